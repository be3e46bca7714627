// evenbeat's own kernels: one for each `Builtin` of the core, which says what they mean.
//
// Each takes one structure, which plan.rs fills. None uses a hidden argument or a cross-lane
// instruction, so the width of a wave does not matter, and none waits for another block.
#include "prelude.h"
#include "tags.h"
#include "copy.h"
#include "patch.h"
#include "scan.h"
#include "reduce.h"
#include "ghash.h"
#include "aes.h"
#include "key.h"
#include "gcm.h"
