// The scalars, vectors, matrices, quaternions and transforms of snippets, laid out as in arrays.
#pragma once

#include "platform.h"

namespace treadle {

// As in kernels, a negative index counts from the end.
template <class I>
int64_t checked(I index, int64_t size, int axis, const char* name) {
    static_assert(!std::is_floating_point_v<I>, "an index must be an integer");
    const int64_t given = static_cast<int64_t>(index);
    const int64_t wrapped = given < 0 && !std::is_unsigned_v<I> ? given + size : given;
    if (wrapped < 0 || wrapped >= size) {
        fail(Fault::INDEX_ERROR, "index %1 is out of bounds for axis %2 of $, which has size %3", name, given, axis,
             size);
    }
    return wrapped;
}

// A parameter of this type converts its argument, and takes no part in deducing T.
template <class T>
using Like = std::enable_if_t<true, T>;

// A 16-bit float that is computed in float32.
template <int FractionBits>
struct Half {
    static constexpr int BIAS = (1 << (14 - FractionBits)) - 1;
    static constexpr int INFINITE = 0x7fff >> FractionBits << FractionBits;
    uint16_t bits = 0;

    Half() = default;
    Half(double x) {
        int magnitude = x != x ? 0x7fff : INFINITE;
        if (std::fabs(x) < std::ldexp(2.0, BIAS)) {
            const int exponent = std::fabs(x) < std::ldexp(1.0, 1 - BIAS) ? 1 - BIAS : std::ilogb(x);
            const double significand = std::rint(std::ldexp(std::fabs(x), FractionBits - exponent));
            magnitude = ((exponent + BIAS - 1) << FractionBits) + static_cast<int>(significand);
        }
        bits = static_cast<uint16_t>(magnitude | (std::signbit(x) ? 0x8000 : 0));
    }
    operator float() const {
        const int magnitude = bits & 0x7fff, exponent = magnitude >> FractionBits ? magnitude >> FractionBits : 1;
        const int significand = magnitude - ((exponent - 1) << FractionBits);
        float size = std::ldexp(static_cast<float>(significand), exponent - BIAS - FractionBits);
        if (magnitude > INFINITE) size = NAN;
        if (magnitude == INFINITE) size = INFINITY;
        return bits >> 15 ? -size : size;
    }
    Half& operator+=(float x) { return *this = *this + x; }
    Half& operator-=(float x) { return *this = *this - x; }
    Half& operator*=(float x) { return *this = *this * x; }
    Half& operator/=(float x) { return *this = *this / x; }
};

}  // namespace treadle

namespace wp {

using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;
using uint16 = uint16_t;
using uint32 = uint32_t;
using uint64 = uint64_t;
using float16 = treadle::Half<10>;
using half = float16;
using bfloat16 = treadle::Half<7>;
using float32 = float;
using float64 = double;

using std::abs, std::sqrt, std::cbrt, std::pow, std::exp, std::log, std::log2, std::log10;
using std::ceil, std::floor, std::rint, std::round, std::trunc, std::isfinite, std::isinf, std::isnan;
using std::sin, std::cos, std::tan, std::asin, std::acos, std::atan, std::atan2, std::sinh, std::cosh, std::tanh;

// clang-format off
template <class T> T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, T b) { return a < b || a != a ? b : a; }
template <class T> T clamp(T x, T low, T high) { return wp::min(wp::max(x, low), high); }
template <class T> T sign(T x) { return x < T(0) ? T(-1) : T(1); }
template <class T> T neg(const T& a) { return -a; }
template <class T> T add(const T& a, const T& b) { return a + b; }
template <class T> T sub(const T& a, const T& b) { return a - b; }
template <class A, class B> auto mul(const A& a, const B& b) { return a * b; }
template <class A, class B> auto div(const A& a, const B& b) { return a / b; }
// clang-format on

template <unsigned N, class T>
struct vec_t {
    using Scalar = T;
    static constexpr unsigned COUNT = N;
    T c[N] = {};

    vec_t() = default;
    vec_t(T fill) {
        for (T& each : c) each = fill;
    }
    template <class... Parts, class = std::enable_if_t<(N > 1) && sizeof...(Parts) == N>>
    vec_t(Parts... parts) : c{static_cast<T>(parts)...} {}
    template <class Other>
    explicit vec_t(const vec_t<N, Other>& other) {
        for (unsigned k = 0; k < N; ++k) c[k] = static_cast<T>(other.c[k]);
    }

    T& flat(unsigned k) { return c[k]; }
    T& operator[](int64_t k) { return c[treadle::checked(k, N, 0, "a vector")]; }
    const T& operator[](int64_t k) const { return c[treadle::checked(k, N, 0, "a vector")]; }
};

template <unsigned Rows, unsigned Columns, class T>
struct mat_t {
    using Scalar = T;
    static constexpr unsigned COUNT = Rows * Columns;
    vec_t<Columns, T> data[Rows];

    mat_t() = default;
    mat_t(T fill) {
        for (auto& row : data) row = fill;
    }
    template <class... Parts, class = std::enable_if_t<(COUNT > 1) && sizeof...(Parts) == COUNT>>
    mat_t(Parts... parts) {
        unsigned k = 0;
        ((flat(k++) = static_cast<T>(parts)), ...);
    }

    T& flat(unsigned k) { return data[k / Columns].c[k % Columns]; }
    auto& operator[](int64_t row) { return data[treadle::checked(row, Rows, 0, "a matrix")]; }
    const auto& operator[](int64_t row) const { return data[treadle::checked(row, Rows, 0, "a matrix")]; }
};

template <class T>
struct quat_t {
    using Scalar = T;
    static constexpr unsigned COUNT = 4;
    T x{}, y{}, z{}, w{};

    quat_t() = default;
    quat_t(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
    quat_t(vec_t<3, T> v, T w) : quat_t(v[0], v[1], v[2], w) {}

    T& flat(unsigned k) { return k == 0 ? x : k == 1 ? y : k == 2 ? z : w; }
    T& operator[](int64_t k) { return flat(treadle::checked(k, 4, 0, "a quaternion")); }
    T operator[](int64_t k) const { return quat_t(*this)[k]; }
};

template <class T>
struct transform_t {
    using Scalar = T;
    static constexpr unsigned COUNT = 7;
    vec_t<3, T> p;
    quat_t<T> q;

    transform_t() = default;
    transform_t(vec_t<3, T> p, quat_t<T> q) : p(p), q(q) {}

    T& flat(unsigned k) { return k < 3 ? p.flat(k) : q.flat(k - 3); }
    T& operator[](int64_t k) { return flat(treadle::checked(k, 7, 0, "a transform")); }
    T operator[](int64_t k) const { return transform_t(*this)[k]; }
};

// Each template with `typename C::Scalar` in its signature takes any of the four.
#define TREADLE_COMPONENTWISE(symbol, Operand, component)                       \
    template <class C, class T = typename C::Scalar>                            \
    C& operator symbol## = (C & a, Operand b) {                                 \
        for (unsigned k = 0; k < C::COUNT; ++k) a.flat(k) symbol## = component; \
        return a;                                                               \
    }                                                                           \
    template <class C, class T = typename C::Scalar>                            \
    C operator symbol(C a, Operand b) {                                         \
        return a symbol## = b;                                                  \
    }
TREADLE_COMPONENTWISE(+, C, b.flat(k))
TREADLE_COMPONENTWISE(-, C, b.flat(k))
TREADLE_COMPONENTWISE(*, typename C::Scalar, b)
TREADLE_COMPONENTWISE(/, typename C::Scalar, b)
#undef TREADLE_COMPONENTWISE

// clang-format off
template <class C> C operator*(typename C::Scalar a, C b) { return b * a; }
template <class C, class T = typename C::Scalar> C operator-(C a) { return a * T(-1); }
template <class C, class T = typename C::Scalar> bool operator!=(C a, C b) { return !(a == b); }
template <class C, class T = typename C::Scalar> T length_sq(C a) { return dot(a, a); }
template <class C, class T = typename C::Scalar> T length(C a) { return std::sqrt(dot(a, a)); }
template <class C, class T = typename C::Scalar> auto extract(const C& a, int64_t k) { return a[k]; }
template <class C, class T = typename C::Scalar> T extract(const C& a, int64_t i, int64_t j) { return a[i][j]; }
// clang-format on

template <class C, class T = typename C::Scalar>
bool operator==(C a, C b) {
    bool equal = true;
    for (unsigned k = 0; k < C::COUNT; ++k) equal &= a.flat(k) == b.flat(k);
    return equal;
}

template <class C, class T = typename C::Scalar>
T dot(C a, C b) {
    T total{};
    for (unsigned k = 0; k < C::COUNT; ++k) total += a.flat(k) * b.flat(k);
    return total;
}

template <unsigned N, class T>
vec_t<N, T> normalize(vec_t<N, T> a) {
    return length(a) > 0 ? a / length(a) : vec_t<N, T>();
}

template <class T>
quat_t<T> normalize(quat_t<T> a) {
    return length(a) > 0 ? a / length(a) : quat_t<T>(0, 0, 0, 1);
}

template <class T>
vec_t<3, T> cross(vec_t<3, T> a, vec_t<3, T> b) {
    return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

template <unsigned N, class T>
vec_t<N, T> min(vec_t<N, T> a, vec_t<N, T> b) {
    for (unsigned k = 0; k < N; ++k) a[k] = wp::min(a[k], b[k]);
    return a;
}

template <unsigned N, class T>
vec_t<N, T> max(vec_t<N, T> a, vec_t<N, T> b) {
    for (unsigned k = 0; k < N; ++k) a[k] = wp::max(a[k], b[k]);
    return a;
}

template <unsigned Rows, unsigned Columns, class T>
mat_t<Columns, Rows, T> transpose(mat_t<Rows, Columns, T> a) {
    mat_t<Columns, Rows, T> result;
    for (unsigned k = 0; k < a.COUNT; ++k) result[k % Columns][k / Columns] = a.flat(k);
    return result;
}

template <unsigned Rows, unsigned Columns, class T>
vec_t<Rows, T> operator*(mat_t<Rows, Columns, T> a, vec_t<Columns, T> b) {
    vec_t<Rows, T> result;
    for (unsigned row = 0; row < Rows; ++row) result[row] = dot(a[row], b);
    return result;
}

template <unsigned Rows, unsigned Inner, unsigned Columns, class T>
mat_t<Rows, Columns, T> operator*(mat_t<Rows, Inner, T> a, mat_t<Inner, Columns, T> b) {
    mat_t<Rows, Columns, T> result;
    for (unsigned row = 0; row < Rows; ++row) result[row] = transpose(b) * a[row];
    return result;
}

template <class T>
quat_t<T> operator*(quat_t<T> a, quat_t<T> b) {
    const vec_t<3, T> u(a.x, a.y, a.z), v(b.x, b.y, b.z);
    return {a.w * v + b.w * u + cross(u, v), a.w * b.w - dot(u, v)};
}

template <class T>
quat_t<T> quat_inverse(quat_t<T> q) {
    return {-q.x, -q.y, -q.z, q.w};
}

template <class T>
vec_t<3, T> quat_rotate(quat_t<T> q, vec_t<3, T> v) {
    const quat_t<T> rotated = q * quat_t<T>(v, 0) * quat_inverse(q);
    return {rotated.x, rotated.y, rotated.z};
}

#define TREADLE_VECTORS(suffix, T)    \
    using vec2##suffix = vec_t<2, T>; \
    using vec3##suffix = vec_t<3, T>; \
    using vec4##suffix = vec_t<4, T>;
#define TREADLE_FLOAT_TYPES(suffix, T)          \
    TREADLE_VECTORS(suffix, T)                  \
    using mat22##suffix = mat_t<2, 2, T>;       \
    using mat33##suffix = mat_t<3, 3, T>;       \
    using mat44##suffix = mat_t<4, 4, T>;       \
    using quat##suffix = quat_t<T>;             \
    using transform##suffix = transform_t<T>;   \
    using spatial_vector##suffix = vec_t<6, T>; \
    using spatial_matrix##suffix = mat_t<6, 6, T>;
TREADLE_FLOAT_TYPES(, float32)
TREADLE_FLOAT_TYPES(h, float16)
TREADLE_FLOAT_TYPES(f, float32)
TREADLE_FLOAT_TYPES(d, float64)
TREADLE_VECTORS(b, int8)
TREADLE_VECTORS(ub, uint8)
TREADLE_VECTORS(s, int16)
TREADLE_VECTORS(us, uint16)
TREADLE_VECTORS(i, int32)
TREADLE_VECTORS(ui, uint32)
TREADLE_VECTORS(l, int64)
TREADLE_VECTORS(ul, uint64)
#undef TREADLE_FLOAT_TYPES
#undef TREADLE_VECTORS

}  // namespace wp
