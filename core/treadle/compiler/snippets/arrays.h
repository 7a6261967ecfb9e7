// The arrays and atomics of snippets, and the frame through which kernels call them.
#pragma once

#include "values.h"

// C's own would abort the process.
#undef assert
#define assert(condition) \
    ((condition) ? void() : ::treadle::fail(::treadle::Fault::ASSERTION_ERROR, "assertion failed: $", #condition))

namespace treadle {

// The shape or the strides of an array, which snippets see as ints.
struct Sizes {
    int64_t values[4];

    int operator[](int64_t axis) const {
        const long long value = values[checked(axis, 4, 0, "a shape")];
        if (value != static_cast<int>(value)) fail(Fault::OVERFLOW_ERROR, "%1 does not fit in int32", "", value);
        return static_cast<int>(value);
    }
};

template <class T, class = void>
static constexpr bool IS_COMPOSITE = false;
template <class T>
static constexpr bool IS_COMPOSITE<T, std::void_t<typename T::Scalar>> = true;

template <class T, class Apply>
T update_each(T* target, T operand, Apply apply) {
    if constexpr (IS_COMPOSITE<T>) {
        for (unsigned k = 0; k < T::COUNT; ++k) operand.flat(k) = update_each(&target->flat(k), operand.flat(k), apply);
        return operand;
    } else {
        return apply(target, operand);
    }
}

}  // namespace treadle

namespace wp {

template <class T>
struct array_t {
    T* data;
    T* grad;
    treadle::Sizes shape, strides;
    int ndim;
    const char* name;

    // The element with one index for each axis.
    template <class... Indices>
    T& operator()(Indices... indices) const {
        if (sizeof...(indices) != ndim) {
            treadle::fail(treadle::Fault::INDEX_ERROR, "$ needs %1 indices, but got %2", name, ndim,
                          sizeof...(indices));
        }
        int64_t offset = 0;
        int axis = 0;
        ((offset += treadle::checked(indices, shape.values[axis], axis, name) * strides.values[axis], ++axis), ...);
        return at(offset);
    }

    // An element by its position in row-major order, whatever the strides.
    template <class Index>
    T& operator[](Index index) const {
        if (ndim == 1) return (*this)(index);
        int64_t size = 1, offset = 0;
        for (int axis = 0; axis < ndim; ++axis) size *= shape.values[axis];
        int64_t rest = treadle::checked(index, size, 0, name);
        for (int axis = ndim; axis--; rest /= shape.values[axis])
            offset += rest % shape.values[axis] * strides.values[axis];
        return at(offset);
    }

    operator T*() const { return data; }

private:
    T& at(int64_t offset) const { return *reinterpret_cast<T*>(reinterpret_cast<intptr_t>(data) + offset); }
};

template <class T, class... Indices>
T& index(const array_t<T>& array, Indices... indices) {
    return array(indices...);
}

template <class T, class... Indices>
T* address(const array_t<T>& array, Indices... indices) {
    return &array(indices...);
}

// Gives `name(pointer, value)` the forms `name(array, i, value)` to `name(array, i, j, k, l, value)`.
#define TREADLE_INDEXED(name)                                                                         \
    template <class T>                                                                                \
    T name(const array_t<T>& a, int64_t i, treadle::Like<T> value) {                                  \
        return name(&a(i), value);                                                                    \
    }                                                                                                 \
    template <class T>                                                                                \
    T name(const array_t<T>& a, int64_t i, int64_t j, treadle::Like<T> value) {                       \
        return name(&a(i, j), value);                                                                 \
    }                                                                                                 \
    template <class T>                                                                                \
    T name(const array_t<T>& a, int64_t i, int64_t j, int64_t k, treadle::Like<T> value) {            \
        return name(&a(i, j, k), value);                                                              \
    }                                                                                                 \
    template <class T>                                                                                \
    T name(const array_t<T>& a, int64_t i, int64_t j, int64_t k, int64_t l, treadle::Like<T> value) { \
        return name(&a(i, j, k, l), value);                                                           \
    }
#define TREADLE_ATOMIC(name, applied)                                                         \
    template <class T>                                                                        \
    T name(T* target, treadle::Like<T> value) {                                               \
        return treadle::update_each(target, value, [](auto* at, auto b) { return applied; }); \
    }                                                                                         \
    TREADLE_INDEXED(name)

template <class T>
T array_store(T* target, treadle::Like<T> value) {
    return *target = value;
}
TREADLE_INDEXED(array_store)
TREADLE_ATOMIC(atomic_add, treadle::fetch_add(at, b))
TREADLE_ATOMIC(atomic_sub, treadle::fetch_add<decltype(b)>(at, -b))
TREADLE_ATOMIC(atomic_min, treadle::update(at, [b](auto a) { return wp::min(a, b); }))
TREADLE_ATOMIC(atomic_max, treadle::update(at, [b](auto a) { return wp::max(a, b); }))
TREADLE_ATOMIC(atomic_exch, treadle::update(at, [b](auto) { return b; }))
#undef TREADLE_ATOMIC
#undef TREADLE_INDEXED

}  // namespace wp

namespace treadle {

// Reads the arguments from their 8-byte slots in order, and then writes the results to the slots after them.
struct Frame {
    int64_t* slot;

    // Through whole words, which a GPU would otherwise copy byte by byte.
    void read(void* value, size_t offset, size_t size) {
        const int64_t word = *slot++;
        memcpy(static_cast<char*>(value) + offset, &word, size);
    }
    void write(const void* value, size_t offset, size_t size) {
        int64_t word = 0;
        memcpy(&word, static_cast<const char*>(value) + offset, size);
        *slot++ = word;
    }

    template <class T>
    void read(wp::array_t<T>& array, int ndim, const char* name) {
        read(&array.data, 0, sizeof array.data);
        read(&array.grad, 0, sizeof array.grad);
        for (int axis = 0; axis < ndim; ++axis) array.shape.values[axis] = *slot++;
        for (int axis = 0; axis < ndim; ++axis) array.strides.values[axis] = *slot++;
        slot += 2;  // The kernel has checked `writable` and `present`.
        array.ndim = ndim;
        array.name = name;
    }
};

#ifdef TREADLE_PROBE
// What `nvrtc.py` puts after a cast to a pointer or a reference, so that the cast cannot drop a const.
struct Mutable {
    // clang-format off
    template <class T> Mutable(T) {}
    template <class T> Mutable(const T*) = delete;
    template <class T> Mutable(wp::array_t<const T>) = delete;
    template <class T> operator T*() const { return nullptr; }
    // clang-format on
};
#endif

}  // namespace treadle
