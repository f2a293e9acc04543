#include "shim/engine/multi_host.h"

#include <arpa/inet.h>
#include <errno.h>

#include "common/base/endpoint.h"
#include "common/base/util.h"
#include "common/settings/parse_values.h"
#include "shim/engine/socket_peers.h"

#define SPANS "a job that spans hosts "

/* Null unless the program is linked with MPI. Any thread may call it, at any time. dlsym() would
 * wait for the loader's lock, which a parked thread may hold. */
extern int MPI_Initialized(int *ret_flag) __attribute__((weak));

static struct launcher {
    const char *all_name, *local_name;
    long all, local;
} launchers[] = {
    {.all_name = "WORLD_SIZE", .local_name = "LOCAL_WORLD_SIZE"}, /* torchrun */
    {.all_name = "WORLD_SIZE", .local_name = "LOCAL_SIZE"},       /* DeepSpeed */
    {.all_name = "OMPI_COMM_WORLD_SIZE", .local_name = "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {.all_name = "PMI_SIZE", .local_name = "MPI_LOCALNRANKS"}, /* MPICH and Intel MPI */
};
static long step_nodes;
static bool has_unplaced_ranks;

static long read_count(const char *variable) {
    const char *value = setting_get(variable);
    return value ? strtol(value, NULL, 10) : 0;
}

static void read_environment(void) {
    int program_errno = errno;
    for (struct launcher *each = launchers; each < launchers + COUNT_OF(launchers); each++) {
        each->all = read_count(each->all_name);
        each->local = read_count(each->local_name);
    }
    step_nodes = read_count("SLURM_STEP_NUM_NODES");
    has_unplaced_ranks = launchers[0].all > 1 && !launchers[0].local && !launchers[1].local;
    errno = program_errno;
}

/* At load, since later the program's threads may be changing the environment. Another library's
 * constructor may have started CUDA before that. */
__attribute__((constructor)) static void know_environment(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, read_environment);
}

void multi_host_note_socket(int fd, struct preflight *preflight) {
    struct endpoint own, peer;
    if (!socket_joins_ranks(fd, FIRST_EPHEMERAL_PORT, &own, &peer))
        return;
    bool is_v4 = IN6_IS_ADDR_V4MAPPED(&peer.host);
    const uint8_t *bytes = peer.host.s6_addr + (is_v4 ? 12 : 0);
    bool is_loopback = is_v4 ? *bytes == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(&peer.host);
    if (!is_loopback && !IN6_ARE_ADDR_EQUAL(&own.host, &peer.host))
        (void)inet_ntop(is_v4 ? AF_INET : AF_INET6, bytes, preflight->peer, sizeof preflight->peer);
}

static bool uses_mpi(void) {
    int flag = 0;
    return MPI_Initialized && MPI_Initialized(&flag) == 0 && flag;
}

void multi_host_describe(struct preflight *preflight) {
    know_environment();
    for (const struct launcher *each = launchers; each < launchers + COUNT_OF(launchers); each++) {
        if (each->local > 0 && each->all > each->local) {
            reasons_add(&preflight->reasons, BLOCKS_ENGINES, SPANS "(%s is %ld, and %s is %ld)",
                        each->all_name, each->all, each->local_name, each->local);
            return;
        }
    }
    const char *sign = step_nodes > 1         ? "SLURM_STEP_NUM_NODES is over 1"
                       : has_unplaced_ranks   ? "WORLD_SIZE is over 1"
                       : preflight->uses_nccl ? "it uses NCCL"
                                              : NULL;
    if (sign && *preflight->peer)
        reasons_add(&preflight->reasons, BLOCKS_ENGINES, SPANS "(%s, and it has a peer at %s)",
                    sign, preflight->peer);
    else if (step_nodes > 1 && uses_mpi())
        reasons_add(&preflight->reasons, BLOCKS_ENGINES, SPANS "(%s, and it uses MPI)", sign);
}
