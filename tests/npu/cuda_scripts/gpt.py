"""Trains a small GPT as scripts for CUDA do: with AMP, DDP under torchrun, and a checkpoint."""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import destroy_process_group, init_process_group
from torch.nn.parallel import DistributedDataParallel as DDP

from torch_npu.contrib import transfer_to_npu  # noqa: F401

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--dtype", default="bfloat16" if torch.cuda.is_bf16_supported() else "float16")
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()
VOCABULARY, LENGTH, WIDTH, HEADS, ACCUMULATION = 16, 8, 32, 2, 2

assert torch.cuda.is_available()
device, rank, ddp = "cuda", 0, "RANK" in os.environ
if ddp:
    init_process_group(backend="nccl")
    rank = int(os.environ["LOCAL_RANK"])
    device = f"cuda:{rank}"
    torch.cuda.set_device(device)
torch.manual_seed(1337 + rank)
torch.cuda.manual_seed(1337 + rank)
torch.backends.cuda.matmul.allow_tf32 = True
torch.backends.cudnn.allow_tf32 = True
device_type = "cuda" if "cuda" in device else "cpu"
ctx = torch.amp.autocast(device_type=device_type, dtype=getattr(torch, args.dtype))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, idx, targets=None):
        assert idx.is_cuda
        x = self.tokens(idx) + self.positions(torch.arange(idx.size(1), device="cuda"))
        heads = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        y = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.dropout(self.projection(y.transpose(1, 2).flatten(2)))
        logits = self.head(x + self.mlp(x))
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.view(-1, VOCABULARY), targets.reshape(-1))


def get_batch():
    data = (torch.randint(VOCABULARY, (8, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY
    return [x.pin_memory().to(device, non_blocking=True) for x in (data[:, :-1], data[:, 1:])]


model = raw_model = GPT().to(device)
scaler = torch.cuda.amp.GradScaler(enabled=args.dtype == "float16")
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2, fused=device_type == "cuda")
if args.compile:
    model = torch.compile(model, fullgraph=True)
if ddp:
    model = DDP(model, device_ids=[rank])

for _ in range(20):
    for step in range(ACCUMULATION):
        with model.no_sync() if ddp and step < ACCUMULATION - 1 else nullcontext():
            with ctx:
                logits, loss = model(*get_batch())
            scaler.scale(loss / ACCUMULATION).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
torch.cuda.synchronize()
assert torch.cuda.max_memory_allocated() > 0

path = os.path.join(args.out, f"{rank}.pt")
torch.save({"model": raw_model.state_dict(), "optimizer": optimizer.state_dict()}, path)
model = GPT().cuda().eval()
model.load_state_dict(torch.load(path, map_location=device)["model"])
idx = torch.tensor([[3]], dtype=torch.long, device=device)
with torch.no_grad(), ctx:
    for _ in range(5):
        idx = torch.cat((idx, model(idx)[0][:, -1].argmax(-1, keepdim=True)), dim=1)
print(f"{idx.device} {logits.dtype} {scaler.get_scale() > 1} {idx[0].tolist()}")
if ddp:
    destroy_process_group()
