// Private copies of the arrays that a kernel only adds to. With one each, workers need no atomics.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "treadle.h"

namespace treadle {

// Of one worker's copies. Zero if the launch cannot use any.
size_t summed_bytes(const tr_launch& launch);

class PrivateSums {
public:
    // May throw std::bad_alloc.
    PrivateSums(const tr_launch& launch, int copies);
    ~PrivateSums();

    int copies() const { return copies_; }
    // The launch's arguments, pointing at one set of copies. Different threads may ask for different sets at once.
    const void* use(int copy);
    // Adds what the workers gathered to the real arrays.
    void merge();

private:
    struct Zeros;

    const tr_launch& launch_;
    const int copies_;
    const size_t bytes_, argument_bytes_;
    std::vector<uint64_t> arguments_;
    std::vector<char> used_;
    std::unique_ptr<Zeros> zeros_;
};

}  // namespace treadle
