// usage: measure REPORT LIBRARY PROGRAM ARG...
// Runs PROGRAM with LIBRARY preloaded, and writes its seconds and peak resident KiB to REPORT.
// A process inherits its peak across fork and exec, so its parent must be as small as this one.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    double began = now();
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setenv("LD_PRELOAD", argv[2], 1);
        execvp(argv[3], argv + 3);
        perror(argv[3]);
        _exit(127);
    }
    int status;
    struct rusage used;
    if (child < 0 || wait4(child, &status, 0, &used) < 0) return 2;
    double seconds = now() - began;
    FILE *report = fopen(argv[1], "w");
    if (!report || fprintf(report, "%f %ld\n", seconds, used.ru_maxrss) < 0 || fclose(report)) return 2;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
