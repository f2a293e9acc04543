#include "tools/snapctl/gpu/single_host.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <strings.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/gpu/driver.h"

static const struct variable {
    const char *name, *wanted;
    const char *also; /* another value that does no harm */
    bool is_set;      /* by us; NCCL's default will do for the others */
} variables[] = {
    {"NCCL_IB_DISABLE", "1", .is_set = true},
    {"NCCL_NET_PLUGIN", "none", .is_set = true},
    {"NCCL_GIN_PLUGIN", "none", .is_set = true},
    {"NCCL_RMA_PLUGIN", "none", .is_set = true},
    {"NCCL_NET", .wanted = "Socket"},
    {"NCCL_GDRCOPY_ENABLE", .wanted = "0"},
    {"NCCL_NVLS_ENABLE", "0", .also = "2"},
    {"NCCL_MNNVL_ENABLE", "0", .also = "2"},
};

static char *read_from_file(const char *path, const char *name) {
    AUTO_FCLOSE FILE *file = fopen(path, "re");
    AUTO_FREE char *line = NULL, *start = text_format("%s=", name);
    for (size_t capacity = 0; file && getline(&line, &capacity, file) > 0;)
        if (text_starts_with(line, start))
            return must(strndup(line + strlen(start), strcspn(line + strlen(start), "\r\n")));
    return NULL;
}

/* From wherever NCCL would take it; or NULL. The caller frees it. */
static char *users_value(const char *name) {
    const char *value = getenv(name);
    if (value)
        return must(strdup(value));
    AUTO_FREE char *own = text_format("%s/.nccl.conf", getenv("HOME") ?: "");
    return read_from_file(setting_get("NCCL_CONF_FILE") ?: own, name)
               ?: read_from_file("/etc/nccl.conf", name);
}

/* A blank value is NCCL's default. */
static bool is_harmless(const struct variable *variable, const char *value) {
    return *value ? !strcasecmp(value, variable->wanted) || !strcmp(value, variable->also ?: "")
                  : !variable->is_set;
}

int single_host_set_variables(void) {
    /* NCCL does not start without the network that it is told to use. */
    AUTO_FREE char *network = users_value("NCCL_NET");
    bool needs_network = network && *network && strcasecmp(network, "Socket") != 0;
    for (const struct variable *it = variables; it < variables + COUNT_OF(variables); it++) {
        AUTO_FREE char *value = users_value(it->name);
        if (value && !is_harmless(it, value))
            print_warning("--single-host leaves %s=%s as it is, which may keep the program from "
                          "being suspended or dumped",
                          it->name, value);
        if (!value && it->is_set && !needs_network)
            TRY(preload_set_variable(it->name, it->wanted));
    }
    return 0;
}

static size_t count_files(const char *pattern) {
    glob_t found = {0};
    size_t count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static bool ask_driver(void) {
    return driver_start() == 0 && driver_supports(0, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED);
}

/* A container is seldom given the switches' devices, so the driver is asked. That is slow, and
 * pointless with one GPU. A child takes the driver's threads and descriptors away with it, but
 * cannot use a driver that a failed restore has started. */
static bool driver_offers_multicast(void) {
    int ends[2];
    if (count_files("/dev/nvidia[0-9]*") < 2)
        return false;
    if (driver.cuInit || pipe2(ends, O_CLOEXEC) < 0)
        return ask_driver();
    pid_t pid = fork();
    if (pid == 0) {
        if (ask_driver())
            (void)!write(ends[1], "", 1);
        _exit(0);
    }
    close_pointed(&ends[1]);
    bool offers = TEMP_FAILURE_RETRY(read(ends[0], &(char){0}, 1)) == 1;
    close_pointed(&ends[0]);
    if (pid > 0)
        (void)TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
    return offers;
}

static const char *find_hardware(void) {
    if (count_files("/dev/infiniband/uverbs*"))
        return "InfiniBand or another RDMA device";
    if (count_files("/dev/nvidia-caps-imex-channels/channel*"))
        return "an IMEX channel";
    return count_files("/dev/nvidia-nvswitch[0-9]*") || driver_offers_multicast() ? "NVSwitch"
                                                                                  : NULL;
}

void single_host_advise(void) {
    const char *hardware = find_hardware();
    if (hardware)
        print_warning("this host has %s, and a program that uses it, as NCCL does, cannot be "
                      "suspended or dumped; if the job runs on one host, add --single-host",
                      hardware);
}
