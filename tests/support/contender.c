/* usage: contender SCRATCH PACE LAYOUT:LOCK...
 *
 * For each LAYOUT:LOCK, starts one job after another until SCRATCH/stop exists. Each takes the lock, and most then kill
 * themselves while they hold it. The witness is independent of the reaper: a kernel lock on another file, which a job
 * takes once it is inside. This is in C because forking a Python costs more than a reap.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static char *lock, owner_file[PATH_MAX], host[HOST_NAME_MAX + 1];
static bool is_directory;
static double pace;

static void report(const char *event) {
    dprintf(open("witness.log", O_WRONLY | O_APPEND | O_CREAT, 0644), "%s %s %d\n", event, lock, getpid());
}

static int checked(int result) {
    if (result < 0) {
        char event[32];
        sprintf(event, "error-%d", errno);
        report(event);
        _exit(0);
    }
    return result;
}

static void dawdle(void) { usleep(drand48() * 2e6 * pace); }

static bool is_over(void) { return access("stop", F_OK) == 0; }

static bool acquire(const char *content) {
    int fd = is_directory && mkdir(lock, 0755) < 0 ? -1 : open(owner_file, O_WRONLY | O_CREAT | O_EXCL, 0644);
    if (fd < 0 && errno == EEXIST)
        return false;
    checked(write(checked(fd), content, strlen(content)));
    checked(close(fd));
    return true;
}

static bool is_ours(const char *content) {
    char found[128] = "";
    int fd = open(owner_file, O_RDONLY);
    bool same = read(fd, found, sizeof found - 1) > 0 && !strcmp(found, content);
    close(fd);
    return same;
}

static void job(char *contest) {
    char content[128], witness_file[PATH_MAX], *layout = strsep(&contest, ":");
    lock = contest, is_directory = !strcmp(layout, "dir");
    snprintf(owner_file, PATH_MAX, is_directory ? "%s/pid" : "%s", lock);
    snprintf(witness_file, PATH_MAX, "%s.witness", basename(lock));
    sprintf(content, strcmp(layout, "metadata") ? "%d\n" : "pid=%d\nhost=%s\n", getpid(), host);
    for (; !acquire(content); dawdle())
        if (is_over())
            return;
    int witness = checked(open(witness_file, O_RDONLY | O_CREAT, 0644));
    if (flock(witness, LOCK_EX | LOCK_NB) < 0)
        report("double-run");
    dawdle();
    if (!is_ours(content)) {
        report("lost-its-lock");
    } else if (drand48() < 0.8) {
        report("crashed");
        kill(getpid(), SIGKILL);
    } else {
        close(witness);
        checked(unlink(owner_file));
        if (is_directory)
            checked(rmdir(lock));
    }
}

static pid_t start(char *contest) {
    long seed = lrand48();
    pid_t parent = getpid(), child = fork();
    if (child)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    srand48(seed);
    if (getppid() == parent)
        job(contest);
    _exit(0);
}

int main(int count, char **arguments) {
    if (count < 4 || chdir(arguments[1]) < 0)
        return 2;
    pace = atof(arguments[2]);
    gethostname(host, HOST_NAME_MAX);
    srand48(getpid());
    pid_t running[count], ended;
    for (int each = 3; each < count; each++)
        running[each] = start(arguments[each]);
    while ((ended = wait(NULL)) > 0)
        for (int each = 3; each < count; each++)
            if (running[each] == ended)
                running[each] = is_over() ? 0 : start(arguments[each]);
    return 0;
}
