/* Lets snapctl back out of its work before SIGTERM, SIGINT or SIGHUP ends it. */
#pragma once

/* From now on such a signal only shuts the socket down, and takes effect when snapctl exits. The
 * same signal again ends it at once. One that is ignored stays so. */
void stop_signals_defer(int socket);

/* Fails, naming the signal, if one has come. */
int stop_signals_check(void);

/* Call it before the socket is closed. */
void stop_signals_allow(void);
