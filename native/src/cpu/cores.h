#pragma once

#include <string>

namespace treadle {

// The cores' worth of time that the process's control groups allow, in version 1 or 2. Infinite without a limit.
double cgroup_quota(const std::string& membership_file, const std::string& mount);

}  // namespace treadle
