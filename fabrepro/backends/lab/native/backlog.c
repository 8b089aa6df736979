/* `watch.py queue DEVICE AFTER FOR` for a FIFO, which marks nothing. Python would take a sixth of a run's time. */
#define _GNU_SOURCE
#include <linux/gen_stats.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#define BOTTLENECK (3 << 16)
/* The kernel writes each reply when it is asked. The replies wait in the socket, and one call reads this many. */
#define BATCH 20

static struct rtattr *field(struct rtattr *first, int size, int type)
{
	for (; RTA_OK(first, size); first = RTA_NEXT(first, size))
		if ((first->rta_type & NLA_TYPE_MASK) == type)
			return first;
	exit(1);
}

static void print_sample(struct nlmsghdr *reply)
{
	if (reply->nlmsg_type != RTM_NEWQDISC)
		exit(1);
	struct gnet_stats_queue queue;
	struct gnet_stats_basic sent;
	struct rtattr *stats = field(TCA_RTA(NLMSG_DATA(reply)), TCA_PAYLOAD(reply), TCA_STATS2);
	memcpy(&queue, RTA_DATA(field(RTA_DATA(stats), RTA_PAYLOAD(stats), TCA_STATS_QUEUE)), sizeof queue);
	memcpy(&sent, RTA_DATA(field(RTA_DATA(stats), RTA_PAYLOAD(stats), TCA_STATS_BASIC)), sizeof sent.bytes);
	unsigned tenth = reply->nlmsg_seq;
	printf("%u.%u5 %u %u 0 %llu\n", tenth / 10, tenth % 10, queue.backlog, queue.drops, sent.bytes);
}

static void print_samples(int link, int count)
{
	static struct nlmsghdr replies[BATCH][32];
	struct iovec places[BATCH];
	struct mmsghdr messages[BATCH];
	for (int i = 0; i < count; i++) {
		places[i] = (struct iovec){replies[i], sizeof replies[i]};
		messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &places[i], .msg_iovlen = 1}};
	}
	if (recvmmsg(link, messages, count, MSG_DONTWAIT, NULL) != count)
		exit(1);
	for (int i = 0; i < count; i++)
		print_sample(replies[i]);
}

int main(int argc, char **argv)
{
	if (argc != 5)
		return 2;
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	long zero_ns = now.tv_sec * 1000000000 + now.tv_nsec + (long)(atof(argv[3]) * 1e9);
	long samples = 10 * atof(argv[4]) + 0.5;
	/* A study may have set a small default size for socket buffers. */
	int link = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), room = 1 << 20;
	setsockopt(link, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room);
	struct { struct nlmsghdr head; struct tcmsg body; } request = {
		.head = {.nlmsg_len = sizeof request, .nlmsg_type = RTM_GETQDISC, .nlmsg_flags = NLM_F_REQUEST | NLM_F_ECHO},
		.body = {.tcm_ifindex = if_nametoindex(argv[2]), .tcm_handle = BOTTLENECK},
	};
	for (long tenth = 0; tenth < samples; tenth++) {
		long due_ns = zero_ns + tenth * 100000000 + 50000000;
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due_ns / 1000000000, due_ns % 1000000000}, NULL);
		request.head.nlmsg_seq = tenth;
		send(link, &request, sizeof request, 0);
		if ((tenth + 1) % BATCH == 0 || tenth + 1 == samples)
			print_samples(link, tenth % BATCH + 1);
	}
	return 0;
}
