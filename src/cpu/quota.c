/* The processor time that Linux's control groups allow, as a container's --cpus sets it. Threads
 * beyond it would spend the quota early in each period, and then all be stopped until the next. */
#include "cpu/cpu.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Number `index` of a file's first line. 0 if there is none, as where a quota is "max". */
static int64_t number_in(const char *folder, const char *name, int index) {
    char path[2 * PATH_MAX], line[64] = "", *next = line;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    int64_t number = 0;
    if (fgets(line, sizeof line, file))
        for (int i = 0; i <= index; i++)
            number = strtoll(next, &next, 10);
    fclose(file);
    return number;
}

/* Every ancestor's quota holds too. In a container the mount may begin at any of them. */
static int64_t least_quota(const char *mount, const char *group, bool is_version_1) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s%s/", mount, is_version_1 ? "/cpu" : "", group);
    int64_t least = INT_MAX;
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = 0;
        int64_t quota = number_in(folder, is_version_1 ? "cpu.cfs_quota_us" : "cpu.max", 0);
        int64_t period =
            number_in(folder, is_version_1 ? "cpu.cfs_period_us" : "cpu.max", !is_version_1);
        if (quota > 0 && period > 0)
            least = min_i64(least, ceil_div(quota, period));
    }
    return least;
}

/* A line is "number:controllers:group", and version 2's has no controllers. */
int cpu_quota(const char *groups_file, const char *mount) {
    FILE *file = fopen(groups_file, "re");
    int64_t least = INT_MAX;
    for (char line[PATH_MAX]; file && fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        for (char *name; group && (name = strsep(&controllers, ","));)
            if (!*name || !strcmp(name, "cpu"))
                least = min_i64(least, least_quota(mount, group, *name));
    }
    if (file)
        fclose(file);
    return (int)least;
}
