/* `watch.py queue DEVICE AFTER FOR` for a FIFO, which marks nothing. Python would take a sixth of a run's time. */
#include <linux/gen_stats.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#define BOTTLENECK (3 << 16)

static struct rtattr *field(struct rtattr *first, int size, int type)
{
	for (; RTA_OK(first, size); first = RTA_NEXT(first, size))
		if ((first->rta_type & NLA_TYPE_MASK) == type)
			return first;
	exit(1);
}

struct sample { struct gnet_stats_queue queue; struct gnet_stats_basic sent; };

static struct sample sample(int link, int device)
{
	static struct { struct nlmsghdr head; struct tcmsg body; } request = {
		.head = {.nlmsg_len = sizeof request, .nlmsg_type = RTM_GETQDISC, .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
	};
	static struct nlmsghdr replies[4096];
	struct sample found = {0};
	int is_found = 0, size;
	send(link, &request, sizeof request, 0);
	while ((size = recv(link, replies, sizeof replies, 0)) > 0)
		for (struct nlmsghdr *reply = replies; NLMSG_OK(reply, size); reply = NLMSG_NEXT(reply, size)) {
			struct tcmsg *queue = NLMSG_DATA(reply);
			if (reply->nlmsg_type <= NLMSG_DONE) {
				if (!is_found)
					exit(1);
				return found;
			}
			if (queue->tcm_ifindex == device && queue->tcm_handle == BOTTLENECK) {
				struct rtattr *stats = field(TCA_RTA(queue), TCA_PAYLOAD(reply), TCA_STATS2);
				memcpy(&found.queue, RTA_DATA(field(RTA_DATA(stats), RTA_PAYLOAD(stats), TCA_STATS_QUEUE)), sizeof found.queue);
				memcpy(&found.sent, RTA_DATA(field(RTA_DATA(stats), RTA_PAYLOAD(stats), TCA_STATS_BASIC)), sizeof found.sent.bytes);
				is_found = 1;
			}
		}
	exit(1);
}

int main(int argc, char **argv)
{
	if (argc != 5)
		return 2;
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	long zero_ns = now.tv_sec * 1000000000 + now.tv_nsec + (long)(atof(argv[3]) * 1e9);
	int link = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), device = if_nametoindex(argv[2]);
	for (long tenth = 0; tenth < (long)(10 * atof(argv[4]) + 0.5); tenth++) {
		long due_ns = zero_ns + tenth * 100000000 + 50000000;
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due_ns / 1000000000, due_ns % 1000000000}, NULL);
		struct sample found = sample(link, device);
		printf("%ld.%ld5 %u %u 0 %llu\n", tenth / 10, tenth % 10, found.queue.backlog, found.queue.drops, found.sent.bytes);
	}
	return 0;
}
