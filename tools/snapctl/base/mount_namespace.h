/* Entering mount namespaces, and giving one its /proc. */
#pragma once

/* Mounts a /proc of this process's PID namespace. Gives what mount() does. */
int mount_proc(void);

/* Gives this process a mount namespace of its own, with such a /proc. */
int mount_own_proc(void);

/* Moves this thread alone to that mount namespace. */
int enter_mount_namespace(int namespace);
