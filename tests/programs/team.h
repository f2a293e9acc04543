/* What the members of a team share. */
#pragma once

#include <string.h>
#include <sys/socket.h>

#include "harness/dialogue.h"

#define TEAM_MAX 8

/* The ends of a datagram socket that they all inherit. */
#define TEAM_SENDING_END 10
#define TEAM_RECEIVING_END 11

/* Sends a descriptor or, given -1, receives one. */
static inline int team_pass(int fd) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {.msg_iov = &byte,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = (struct cmsghdr *)control;
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    EXPECT((fd < 0 ? recvmsg(TEAM_RECEIVING_END, &message, 0)
                   : sendmsg(TEAM_SENDING_END, &message, 0)) == 1);
    memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
}
