// The parts of the standard library that snippets and these headers use. NVRTC has only the maths functions built in.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using intptr_t = int64_t;
using uintptr_t = uint64_t;

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define M_E 2.718281828459045
#define M_PI 3.141592653589793
#define FLT_EPSILON 0x1p-23f
#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define DBL_EPSILON 0x1p-52
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023
#define INT_MAX INT32_MAX
#define INT_MIN INT32_MIN
#define UINT_MAX UINT32_MAX
#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 4294967295u
#define INT64_MAX 9223372036854775807ll
#define INT64_MIN (-INT64_MAX - 1)
#define UINT64_MAX 18446744073709551615ull

namespace std {

using ::abs, ::fabs, ::fmin, ::fmax, ::fmod, ::fma, ::copysign, ::hypot, ::sqrt, ::cbrt, ::pow, ::erf, ::erfc;
using ::ceil, ::floor, ::rint, ::round, ::trunc, ::isfinite, ::isinf, ::isnan, ::signbit, ::ilogb, ::ldexp, ::frexp;
using ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::memcpy, ::memset, ::printf, ::size_t;
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh;
using ::asinh, ::acosh, ::atanh, ::lgamma, ::tgamma, ::fdim, ::modf, ::remainder, ::nextafter, ::nearbyint, ::lround;

// clang-format off
template <bool, class Then, class Else> struct conditional { using type = Then; };
template <class Then, class Else> struct conditional<false, Then, Else> { using type = Else; };
template <bool If, class Then, class Else> using conditional_t = typename conditional<If, Then, Else>::type;
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool If, class T = void> using enable_if_t = typename enable_if<If, T>::type;
template <class...> using void_t = void;
template <class A, class B> static constexpr bool is_same_v = false;
template <class T> static constexpr bool is_same_v<T, T> = true;
template <class T> static constexpr bool is_floating_point_v = is_same_v<T, float> || is_same_v<T, double>;
template <class T> static constexpr bool is_unsigned_v = is_same_v<T, bool> || is_same_v<T, uint8_t> ||
    is_same_v<T, uint16_t> || is_same_v<T, uint32_t> || is_same_v<T, uint64_t> || is_same_v<T, unsigned long>;
// clang-format on

}  // namespace std
