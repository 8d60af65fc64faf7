// Turns CUDA source into a shared object for this CPU.
#pragma once

#include <string>

namespace stand_in {

struct Translation {
    std::string kernel_name;
    std::string text;  // line for line with the source
};

// Both throw std::runtime_error, with the compiler's log as its message.
Translation translate(const std::string& source);
// Gives the object's path in the cache.
std::string compile(const std::string& source, const Translation& translation);

}  // namespace stand_in
