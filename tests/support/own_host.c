/* Preloaded, this gives the PID namespace $OWN_HOST the number that the kernel keeps for the machine's own, so that
   the processes in it take it for a host and not for a container. Any namespace inside it is still a container. */
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <asm/stat.h>
#include <linux/fcntl.h>

#define HOSTS_NUMBER 0xEFFFFFFC

int stat(const char *path, struct stat *info)
{
    int result = syscall(SYS_newfstatat, AT_FDCWD, path, info, 0);
    const char *own = getenv("OWN_HOST");
    if (result == 0 && own && strstr(path, "/ns/pid") && info->st_ino == strtoul(own, NULL, 10))
        info->st_ino = HOSTS_NUMBER;
    return result;
}

/* Which name a program calls depends on the C library that it was built for. */
int stat64(const char *path, struct stat *info) { return stat(path, info); }
int __xstat(int version, const char *path, struct stat *info) { return stat(path, info); }
int __xstat64(int version, const char *path, struct stat *info) { return stat(path, info); }
