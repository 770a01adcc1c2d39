/* Preloaded, this sets a process's wall clock off by $SKEW seconds. Unlike libfaketime it leaves file times to the
   kernel, as on a real client with a wrong clock. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
    const char *skew = getenv("SKEW");
    int result = syscall(SYS_clock_gettime, clock, now);
    if (result == 0 && skew && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        now->tv_sec += atoi(skew);
    return result;
}
