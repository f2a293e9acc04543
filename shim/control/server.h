/* The control socket, which snapctl connects to. See common/protocol/protocol.h. */
#pragma once

int server_start(void);
void server_stop_in_child(void);
