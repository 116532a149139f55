// The whole C++ front end.
#pragma once

#include "config.h"
#include "data_type.h"
#include "element.h"
#include "error.h"
#include "function.h"
#include "kernel.h"
#include "symbolic_scalar.h"
#include "tensor.h"
#include "tile_shape.h"
#include "tilefwk_op.h"
