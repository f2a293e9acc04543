#include "tools/snapctl/agent/owner.h"

int owner_of(const struct peer *peer, char ret_name[OWNER_NAME_SIZE]) {
    (void)snprintf(ret_name, OWNER_NAME_SIZE, "user-%u", peer->caller.credentials.uid);
    return 0;
}
