/* Passes bytes between a client and the program, unchanged. It reads from one side only when the
 * other has taken all that came before, so a slow reader slows its writer. */
#pragma once

#include "tools/snapctl/serve/event_loop.h"
#include "tools/snapctl/serve/http_framing.h"

struct side {
    struct watch watch;
    char *held; /* what it said that the other side has yet to take, or NULL */
    size_t held_size;
    bool has_ended;
};

struct relay {
    struct side client, program;
    struct http_framing http_framing;
    uint64_t started_ns, moved_ns;
    bool has_client_spoken;
    bool has_lost_bytes; /* so its end must not look like a proper one */
};

/* Of all relays together. */
struct traffic {
    uint64_t received_bytes, sent_bytes; /* from clients, and to them */
    uint64_t moved_ns;                   /* but for what is said to a probe */
};

enum relay_course {
    RELAY_GOES_ON,
    RELAY_ENDED,
    RELAY_BROKE,
};

/* Takes over a connection to the program. */
void relay_start(struct relay *relay, int fd);

/* For an event on one of its watches. */
enum relay_course relay_move(struct relay *relay, const struct watch *ready,
                             struct traffic *traffic);

/* Whether a reply may be owed, by the bytes that have been read. */
bool relay_is_owed(const struct relay *relay);

/* The same, or whether bytes are on their way. */
bool relay_is_busy(const struct relay *relay);

/* Whether another connection to the program could take the place of this one. A request may
 * have come, as long as none of it has been read. */
bool relay_is_at_rest(const struct relay *relay);

/* If it is `cut` short, both sides see an error. */
void relay_close(struct relay *relay, bool cut);
