/* How many cores this process may use. */

static int read_numbers(const char* group, const char* name, long numbers[2]) {
    char path[1200];
    snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", group, name);
    FILE* file = fopen(path, "r");
    if (!file) return 0;
    const int count = fscanf(file, "%ld %ld", &numbers[0], &numbers[1]);
    fclose(file);
    return count;
}

/* At most `cores`: the tightest CPU quota of this process's control group and its ancestors, under version 2 or 1. */
static long quota_cores(long cores) {
    FILE* membership = fopen("/proc/self/cgroup", "r");
    if (!membership) return cores;
    for (char line[1024], group[1100]; fgets(line, sizeof line, membership);) {
        char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path) continue;
        *path++ = 0;
        path[strcspn(path, "\n")] = 0;
        const int root = snprintf(group, sizeof group, "/%s", controllers);
        strcat(group, path);
        for (char* end = group + strlen(group); end && end >= group + root; end = strrchr(group, '/')) {
            long quota[3];
            *end = 0;
            const bool is_set = read_numbers(group, "cpu.max", quota) == 2 ||
                                (read_numbers(group, "cpu.cfs_quota_us", quota) == 1 &&
                                 read_numbers(group, "cpu.cfs_period_us", quota + 1) == 1);
            if (is_set && quota[0] > 0 && quota[1] > 0 && (quota[0] - 1) / quota[1] < cores)
                cores = (quota[0] - 1) / quota[1] + 1;
        }
    }
    fclose(membership);
    return cores;
}

static int count_cores(int most) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) cores = CPU_COUNT(&allowed);
#endif
    return (int)quota_cores(cores < 1 ? 1 : cores < most ? cores : most);
}
