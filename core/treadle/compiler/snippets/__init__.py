"""Functions whose body is C++. This is the only part of Treadle that needs a C++ compiler."""
