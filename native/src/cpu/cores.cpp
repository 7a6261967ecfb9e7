// How many cores the process may use. More threads than that would be throttled or wait for each other.
#include "cpu/cores.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "treadle.h"

namespace treadle {
namespace {

int cores_in_affinity_mask() {
#ifdef __linux__
    cpu_set_t mask[8];  // a single one holds only 1,024 cores
    if (sched_getaffinity(0, sizeof mask, mask) == 0) return CPU_COUNT_S(sizeof mask, mask);
#endif
    return static_cast<int>(std::thread::hardware_concurrency());
}

// An absent file, "max" and -1 all mean that there is no limit.
double quota_of_group(const std::string& folder) {
    double quota = 0, period = 0;
    if (std::ifstream version2{folder + "/cpu.max"}) {
        version2 >> quota >> period;
    } else {
        std::ifstream{folder + "/cpu.cfs_quota_us"} >> quota;
        std::ifstream{folder + "/cpu.cfs_period_us"} >> period;
    }
    return quota > 0 && period > 0 ? quota / period : INFINITY;
}

}  // namespace

double cgroup_quota(const std::string& membership_file, const std::string& mount) {
    double quota = INFINITY;
    std::ifstream membership{membership_file};
    for (std::string line; std::getline(membership, line);) {
        std::istringstream fields{line};
        std::string id, controllers, group;
        std::getline(std::getline(std::getline(fields, id, ':'), controllers, ':'), group);
        if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;

        // Every ancestor's limit applies, and a container sees its own group as the root.
        for (size_t end = group.size(); end != std::string::npos; end = group.rfind('/')) {
            group.resize(end);
            quota = std::min(quota, quota_of_group(mount + "/" + controllers + group));
        }
    }
    return quota;
}

}  // namespace treadle

int32_t tr_core_count(void) {
    double cores = treadle::cores_in_affinity_mask();
    try {
        cores = std::min(cores, std::ceil(treadle::cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup")));
    } catch (const std::bad_alloc&) {
        return 1;
    }
    return std::max(1, static_cast<int32_t>(cores));
}
