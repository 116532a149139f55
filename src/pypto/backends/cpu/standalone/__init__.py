"""A kernel with all that it calls, as one object file that needs only the C library."""

from collections.abc import Sequence

from pypto.backends.cpu import compiler, context, kernel, llvm
from pypto.backends.cpu.standalone import launch, processors
from pypto.backends.cpu.standalone.launch import Status
from pypto.backends.cpu.target import Target
from pypto.ir import tile as ir
from pypto.ir.expr import Expr
from pypto.passes.tile import aliasing

# Must run on any processor of the architecture, to say that the rest cannot.
_PLAIN = {
    True: 'nounwind noinline "target-cpu"="x86-64" "target-features"="+sse2"',
    False: "nounwind noinline",
}

_SHELL = """
@"{state}" = weak global [{state_bytes} x i8] zeroinitializer, align 128
@verdict = internal global i32 0

define internal i32 @supported() {plain} {{
{probe}
}}

define i32 @openpto.entry({parameters}i32 %threads) {plain} {{
{gather}
  %known = load atomic i32, ptr @verdict monotonic, align 4
  %passed = icmp ne i32 %known, 0
  br i1 %passed, label %run, label %probe
probe:
  %found = call i32 @supported()
  store atomic i32 %found, ptr @verdict monotonic, align 4
  %passes = icmp ne i32 %found, 0
  br i1 %passes, label %run, label %refuse
refuse:
  ret i32 {unsupported}
run:
  %address = ptrtoint ptr %words to i64
  %count = sext i32 %threads to i64
  %status = call i64 @launch(i64 %address, i64 %count)
  %code = trunc i64 %status to i32
  ret i32 %code
}}
"""


def build(
    function: ir.Function,
    pattern: aliasing.Pattern,
    target: Target,
    *,
    symbol: str,
    slots: Sequence[int] | None,
    equal: Sequence[tuple[Expr, Expr]],
    state: str,
) -> bytes:
    """An object that defines `int symbol(arguments..., int threads)`, which gives a `Status`.

    A kernel's words are the address of each parameter, each dynamic axis, and room for the record
    of a failed check. `slots` says which word each argument is; without it, the one argument points
    to them all. A call is refused unless each pair of sizes in `equal` agrees. Objects with the
    same `state`, a weak symbol, share their threads and scratch memory.
    """
    generated = compiler.generate(function, pattern, target)
    modules, pending = {kernel.ENTRY: generated.module}, list(generated.module.imports)
    while pending:
        if (name := pending.pop()) in compiler.ROUTINES and name not in modules:
            modules[name] = compiler.ROUTINES[name](target)
            pending += modules[name].imports
    launcher = launch.build(function, equal, generated, state, target, "fork_join" in modules)
    shell = _SHELL.format(
        state=state,
        state_bytes=launch.STATE_BYTES,
        plain=_PLAIN[target.is_x86],
        probe=processors.probe(target),
        unsupported=int(Status.UNSUPPORTED_CPU),
        **_arguments(slots, len(function.params)),
    )
    texts = [launcher.text() + shell + processors.declarations(target)]
    texts += [module.text() for module in modules.values()]
    return llvm.linked_object_code(texts, target, {"openpto.entry": symbol})


def _arguments(slots: Sequence[int] | None, pointers: int) -> dict[str, str]:
    if slots is None:
        return {"parameters": "ptr %words, ", "gather": ""}
    typed = {slot: f"{'ptr' if slot < pointers else 'i64'} %a{slot}" for slot in slots}
    lines = [f"%words = alloca [{len(slots) + context.FAULT_BYTES // 8} x i64]"]
    for slot, argument in typed.items():
        lines.append(f"%p{slot} = getelementptr i64, ptr %words, i64 {slot}")
        lines.append(f"store {argument}, ptr %p{slot}")
    return {"parameters": "".join(f"{x}, " for x in typed.values()), "gather": "\n".join(lines)}
