/* A thread that lasts as long as the program and runs what it is handed, so that its share of the
 * driver's state has to survive a suspend. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

struct actor {
    pthread_t thread;
    sem_t handed, finished;
    void (*task)(void);
};

void actor_start(struct actor *actor);

/* Returns when the task has. */
void actor_run(struct actor *actor, void (*task)(void));
