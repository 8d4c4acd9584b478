/* Two processes of several threads each. One thread of each is for ever being replaced by its own
 * child, so it is only by luck that a single look at them finds them all. It runs while its
 * directory has `config.toml`, and prints both process ids. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void start(void *(*work)(void *)) {
    pthread_t thread;
    while (pthread_create(&thread, NULL, work, NULL)) usleep(1000);
    pthread_detach(thread);
}

static void *stay(void *unused) {
    for (;;) pause();
    return unused;
}

static void *relay(void *unused) {
    usleep(1000);
    start(relay);
    return unused;
}

int main(void) {
    pid_t child = fork();
    for (int count = 0; count < 4; count++) start(stay);
    start(relay);
    if (child) dprintf(STDOUT_FILENO, "%d %d\n", getpid(), child);
    while (!access("config.toml", F_OK)) usleep(30000);
    return 0;
}
