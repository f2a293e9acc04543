/* The checks of the programs that snapctl runs, and of the snapctl that sudo runs. */
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/doctor/checks.h"
#include "tools/snapctl/process/file_digest.h"

static bool is_this_snapctl(const char *path) {
    struct stat own, other;
    char digests[2][DIGEST_SIZE];
    if (stat("/proc/self/exe", &own) < 0 || stat(path, &other) < 0 || own.st_size != other.st_size)
        return false;
    struct digest_job jobs[] = {
        {.path = "/proc/self/exe", .size = (uint64_t)own.st_size, .digest = digests[0]},
        {.path = path, .size = (uint64_t)own.st_size, .digest = digests[1]},
    };
    file_digests_take(jobs, COUNT_OF(jobs));
    return !jobs[0].error && !jobs[1].error && strcmp(digests[0], digests[1]) == 0;
}

static void check_sudo(struct doctor *doctor) {
    static const char remedy[] = "run `snapctl get-criu`";
    char folders[] = SYSTEM_PATH;
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));) {
        AUTO_FREE char *path = text_format("%s/snapctl", folder);
        if (!is_executable(path))
            continue;
        bool same = is_this_snapctl(path);
        doctor_note(doctor, "sudo", same ? VERDICT_OK : VERDICT_WARN, remedy,
                    "`sudo snapctl` runs %s, which is %s", path,
                    same ? "this version" : "another version or program");
        return;
    }
    doctor_note(doctor, "sudo", VERDICT_WARN, remedy, "`sudo snapctl` would find no snapctl");
}

void doctor_check_criu(struct doctor *doctor, enum verdict fault) {
    char version[32];
    bool is_root = geteuid() == 0;
    if (criu_check_program(version) < 0 ||
        (is_root && (criu_check_privilege() < 0 || criu_check_restoring(false) < 0)))
        doctor_note(doctor, "criu", fault, "only `dump`, and `restore` of a dump, need it", "%s",
                    failure_text());
    else if (is_root)
        doctor_note(doctor, "criu", VERDICT_OK, NULL, "version %s, and the privilege to use it",
                    version);
    else
        doctor_note(doctor, "criu", fault,
                    "dump and restore with `sudo snapctl`, or start the agent with " START_AGENT,
                    "version %s, which needs root", version);
    if (!is_root)
        check_sudo(doctor);
}

void doctor_check_rclone(struct doctor *doctor) {
    const char *name = setting_get("GPUSNAP_RCLONE") ?: "rclone";
    AUTO_FREE char *path = strchr(name, '/') ? must(strdup(name)) : program_find(name);
    if (is_executable(path))
        doctor_note(doctor, "rclone", VERDICT_OK, NULL, "%s", path);
    else
        doctor_note(doctor, "rclone", VERDICT_WARN,
                    setting_get("GPUSNAP_RCLONE") ? "correct GPUSNAP_RCLONE, or unset it"
                                                  : "run `sudo apt-get install rclone`",
                    "there is no '%s', which only `push`, `pull` and --from need", name);
}
