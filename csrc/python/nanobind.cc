// Compiles nanobind's own library, which it ships as source.
#include <nb_combined.cpp>  // NOLINT(bugprone-suspicious-include)
