/* A preload that puts a process in a network of its own, as a container does: it finds no socket by an
 * abstract name. */
#define _DEFAULT_SOURCE
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

int connect(int socket, const struct sockaddr *address, socklen_t bytes) {
    if (address->sa_family == AF_UNIX && !((const struct sockaddr_un *)address)->sun_path[0]) return errno = ECONNREFUSED, -1;
    return syscall(SYS_connect, socket, address, bytes);
}
