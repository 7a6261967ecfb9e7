// What differs between the host's compiler and NVRTC: the standard library, leaving after a fault, and atomics.
#pragma once

#ifdef __CUDACC_RTC__
#include "standard.h"
#ifdef TREADLE_PROBE
#define TREADLE_EXPORT static  // Checked, but not compiled.
#else
#define TREADLE_EXPORT extern "C"
#endif
#else
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#define TREADLE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace treadle {

// What a snippet's caller raises. `function.py` has the Python class of each kind, and the same size.
struct Fault {
    enum Kind : int64_t { RUNTIME_ERROR, INDEX_ERROR, OVERFLOW_ERROR, ASSERTION_ERROR } kind;
    char text[184];
};

// In `format`, $ stands for `text`, and 1, 2 or 3 after a % for that number. A GPU has no snprintf.
__attribute__((noinline)) inline void describe(Fault* fault, Fault::Kind kind, const char* format, const char* text,
                                               int64_t first, int64_t second, int64_t third) {
    size_t length = 0;
    const auto put = [&](char letter) {
        if (length < sizeof fault->text - 1) fault->text[length++] = letter;
    };
    for (; *format; ++format) {
        if (*format == '$') {
            for (const char* letter = text; *letter; ++letter) put(*letter);
        } else if (*format == '%') {
            const char which = *++format;
            const int64_t number = which == '1' ? first : which == '2' ? second : third;
            const uint64_t size = number < 0 ? 0 - static_cast<uint64_t>(number) : number;
            uint64_t place = 1;
            while (size / place >= 10) place *= 10;
            if (number < 0) put('-');
            for (; place; place /= 10) put(static_cast<char>('0' + size / place % 10));
        } else {
            put(*format);
        }
    }
    fault->text[length] = 0;
    fault->kind = kind;
}

#ifdef __CUDACC_RTC__

// A GPU cannot unwind. But NVRTC inlines all that is not recursive, so this code ends up in the entry point, finds its
// frame, and returns from it. `nvrtc.py` refuses PTX in which it lies anywhere else.
[[noreturn]] __forceinline__ void fail(Fault::Kind kind, const char* format, const char* text = "", int64_t first = 0,
                                       int64_t second = 0, int64_t third = 0) {
    int64_t* slots;
    asm volatile("ld.param.u64 %0, [treadle_entry_param_0];" : "=l"(slots));
    describe(reinterpret_cast<Fault*>(slots + TREADLE_REPORT_SLOT), kind, format, text, first, second, third);
    asm volatile("st.param.b32 [func_retval0], 1; ret; // treadle fault" ::: "memory");
    __builtin_unreachable();
}

template <class Call>
int32_t guarded(int64_t*, Call call) {
    call();
    return 0;
}

inline void flush_output() {}

// Replace `*target` with `change(*target)`, and give the old value. A narrow one is swapped within its 32-bit word.
template <class T, class Change>
T update(T* target, Change change) {
    T old;
    if (__isLocal(target)) {  // No other thread sees it, and atomics there are illegal.
        old = *target;
        *target = change(old);
        return old;
    }
    using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    const size_t offset = sizeof(T) < sizeof(Word) ? reinterpret_cast<uintptr_t>(target) % sizeof(Word) : 0;
    Word* const word = reinterpret_cast<Word*>(reinterpret_cast<char*>(target) - offset);
    const Word mask = ~Word(0) >> 8 * (sizeof(Word) - sizeof(T)) << 8 * offset;
    for (Word seen = *static_cast<volatile Word*>(word);;) {
        const Word expected = seen;
        Word bits = expected >> 8 * offset;
        memcpy(&old, &bits, sizeof old);
        const T changed = change(old);
        memcpy(&bits, &changed, sizeof changed);
        seen = atomicCAS(word, expected, (expected & ~mask) | (bits << 8 * offset & mask));
        if (seen == expected) return old;
    }
}

// Add to `*target`, with one instruction if there is one.
template <class T>
T fetch_add(T* target, T value) {
    if constexpr (sizeof(T) >= 4) {
        using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
        using Operand = std::conditional_t<std::is_floating_point_v<T>, T, Word>;
        if (!__isLocal(target)) return atomicAdd(reinterpret_cast<Operand*>(target), static_cast<Operand>(value));
    }
    return update(target, [&](T old) { return old + value; });
}

#else

[[noreturn]] __attribute__((cold)) inline void fail(Fault::Kind kind, const char* format, const char* text = "",
                                                    int64_t first = 0, int64_t second = 0, int64_t third = 0) {
    Fault fault{};
    describe(&fault, kind, format, text, first, second, third);
    throw fault;
}

// Kernels cannot unwind, so whatever `call` throws ends here, as a Fault in the frame.
template <class Call>
int32_t guarded(int64_t* slots, Call call) noexcept {
    try {
        try {
            call();
            return 0;
        } catch (const Fault&) {
            throw;
        } catch (const std::exception& error) {
            fail(Fault::RUNTIME_ERROR, "uncaught C++ exception: $", error.what());
        } catch (...) {
            fail(Fault::RUNTIME_ERROR, "uncaught C++ exception");
        }
    } catch (const Fault& fault) {
        memcpy(slots + TREADLE_REPORT_SLOT, &fault, sizeof fault);
        return 1;
    }
}

inline void flush_output() { fflush(nullptr); }

template <class T, class Change>
T update(T* target, Change change) {
    T old, changed;
    __atomic_load(target, &old, __ATOMIC_RELAXED);
    do {
        changed = change(old);
    } while (!__atomic_compare_exchange(target, &old, &changed, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return old;
}

template <class T>
T fetch_add(T* target, T value) {
    return update(target, [&](T old) { return old + value; });
}

#endif

}  // namespace treadle
