// The device library's functions beside the C library's. They agree within a few last places.
#include "case.h"

#ifdef __HIP__
#define DECLARE(name, ...)                                       \
    extern "C" DEVICE f32 __ocml_##name##_f32(__VA_ARGS__(f32)); \
    extern "C" DEVICE f64 __ocml_##name##_f64(__VA_ARGS__(f64));
#else
#define DECLARE(name, ...)
#endif
#define ONE(T) T
#define TWO(T) T, T

#define COMPARE(name, parameters, ...)                                                             \
    DECLARE(name, parameters)                                                                      \
    VECTOR(near32_##name, f32,                                                                     \
           return EITHER(__ocml_##name##_f32(__VA_ARGS__), f32(__builtin_##name(__VA_ARGS__))))    \
    VECTOR(near64_##name, f64,                                                                     \
           return EITHER(__ocml_##name##_f64(__VA_ARGS__), __builtin_##name(__VA_ARGS__)))

COMPARE(sin, ONE, a)
COMPARE(cos, ONE, a)
COMPARE(tan, ONE, a)
COMPARE(asin, ONE, a)
COMPARE(atan, ONE, a)
COMPARE(tanh, ONE, a)
COMPARE(exp, ONE, a)
COMPARE(expm1, ONE, a)
COMPARE(log, ONE, a)
COMPARE(log1p, ONE, a)
COMPARE(cbrt, ONE, a)
COMPARE(erf, ONE, a)
COMPARE(pow, TWO, a + 0, b + 0)
COMPARE(fmod, TWO, a, b)
COMPARE(hypot, TWO, a + 0, b + 0)

// The hardware's own, which take turns and base two.
constexpr f64 TURN = 6.283185307179586;
INLINE f32 moderate(u32 bits) { return (bits % 20000 + 1) / 100000.f; }
VECTOR(near32_native, u32, f32 x = moderate(a), y = moderate(b);
       return EITHER(__builtin_amdgcn_sinf(x), f32(__builtin_sin(TURN * x))) *
              EITHER(__builtin_amdgcn_cosf(y), f32(__builtin_cos(TURN * y))) *
              EITHER(__builtin_amdgcn_rsqf(x), f32(1 / __builtin_sqrt(x))))
