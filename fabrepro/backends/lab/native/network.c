/* The part of the guest's first process that builds the nodes and links.
 *
 * `ip` and `ethtool` could do the same, but starting them once for each node would take an eighth of a run's time.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <linux/veth.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <netinet/ether.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <unistd.h>

#include "init.h"

#define NETMASK "255.255.255.0"
/* Linux has 64 features. */
#define MOST_FEATURES 512

/* This socket belongs to the node that is being configured. */
static int control = -1;

static void choose(const char *node)
{
	close(control);
	enter(node);
	control = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
}

static struct sockaddr address_of(const char *text)
{
	union { struct sockaddr_in internet; struct sockaddr any; } address = {{AF_INET, 0, {inet_addr(text)}, {0}}};
	return address.any;
}

static void change(const char *device, unsigned long what, struct ifreq request)
{
	strncpy(request.ifr_name, device, IFNAMSIZ - 1);
	must(ioctl(control, what, &request) >= 0, device);
}

/* Make a network namespace, under the name at which `ip netns` expects it. */
void add_node(const char *node)
{
	char *path = joined("/run/netns/", node);
	close(creat(path, 0444));
	enter("");
	must(unshare(CLONE_NEWNET) == 0 && mount("/proc/self/ns/net", path, NULL, MS_BIND, NULL) == 0, node);
	/* A device with a link-local IPv6 address would send packets of its own through the queues. */
	set(node, "/proc/sys/net/ipv6/conf/default/addr_gen_mode", "1");
	choose(node);
	change("lo", SIOCSIFFLAGS, (struct ifreq){.ifr_flags = IFF_UP | IFF_LOOPBACK});
}

/* This is one end of a veth pair as netlink takes it: a header, and three attributes. */
struct end {
	struct ifinfomsg header;
	struct rtattr name_is;
	char name[IFNAMSIZ];
	struct rtattr mac_is;
	struct ether_addr mac;
	char padding[2];
	struct rtattr namespace_is;
	int namespace;
};

/* The words are a node, a device and its MAC address. */
static struct end end_of(char **word)
{
	struct end end = {
		.name_is = {RTA_LENGTH(IFNAMSIZ), IFLA_IFNAME},
		.mac_is = {RTA_LENGTH(sizeof end.mac), IFLA_ADDRESS},
		.mac = *ether_aton(word[2]),
		.namespace_is = {RTA_LENGTH(sizeof end.namespace), IFLA_NET_NS_FD},
		.namespace = open(joined("/run/netns/", word[0]), O_RDONLY | O_CLOEXEC),
	};
	strncpy(end.name, word[1], IFNAMSIZ - 1);
	return end;
}

/* Make a veth pair. There are three words for each end. */
void add_link(char **word)
{
	struct {
		struct nlmsghdr header;
		struct end near;
		struct rtattr info, kind_is;
		char kind[8];
		struct rtattr data, peer_is;
		struct end far;
	} request = {
		.header = {sizeof request, RTM_NEWLINK, NLM_F_REQUEST | NLM_F_CREATE | NLM_F_EXCL | NLM_F_ACK, 0, 0},
		.near = end_of(word),
		.info = {RTA_LENGTH(RTA_LENGTH(sizeof request.kind) + RTA_LENGTH(RTA_LENGTH(sizeof request.far))), IFLA_LINKINFO},
		.kind_is = {RTA_LENGTH(sizeof request.kind), IFLA_INFO_KIND},
		.kind = "veth",
		.data = {RTA_LENGTH(RTA_LENGTH(sizeof request.far)), IFLA_INFO_DATA},
		.peer_is = {RTA_LENGTH(sizeof request.far), VETH_INFO_PEER},
		.far = end_of(word + 3),
	};
	struct { struct nlmsghdr header; struct nlmsgerr result; } reply;
	/* The kernel would refuse a name that the socket's own namespace has, wherever the device is to go. */
	enter("");
	int netlink = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
	must(send(netlink, &request, sizeof request, 0) > 0 && recv(netlink, &reply, sizeof reply, 0) > 0, word[1]);
	errno = -reply.result.error;
	must(errno == 0, word[1]);
	close(netlink);
	close(request.near.namespace);
	close(request.far.namespace);
}

/* Bring a device up. The words are its node, name, address and MTU, and the far end's address and MAC address. */
void add_port(char **word)
{
	choose(word[0]);
	change(word[1], SIOCSIFADDR, (struct ifreq){.ifr_addr = address_of(word[2])});
	change(word[1], SIOCSIFNETMASK, (struct ifreq){.ifr_netmask = address_of(NETMASK)});
	change(word[1], SIOCSIFMTU, (struct ifreq){.ifr_mtu = atoi(word[3])});
	change(word[1], SIOCSIFFLAGS, (struct ifreq){.ifr_flags = IFF_UP | IFF_BROADCAST | IFF_MULTICAST});
	/* The neighbour is permanent, since ARP would be delayed and lost like the data. */
	struct arpreq neighbour = {address_of(word[4]), {ARPHRD_ETHER, ""}, ATF_COM | ATF_PERM, {0}, ""};
	memcpy(neighbour.arp_ha.sa_data, ether_aton(word[5]), ETH_ALEN);
	strncpy(neighbour.arp_dev, word[1], sizeof neighbour.arp_dev - 1);
	must(ioctl(control, SIOCSARP, &neighbour) == 0, word[4]);
}

/* The words are a node, a network's address and mask, and the gateway. */
void add_route(char **word)
{
	struct rtentry route = {
		.rt_dst = address_of(word[1]),
		.rt_genmask = address_of(word[2]),
		.rt_gateway = address_of(word[3]),
		.rt_flags = RTF_UP | RTF_GATEWAY,
	};
	choose(word[0]);
	must(ioctl(control, SIOCADDRT, &route) == 0, word[1]);
}

/* Do as `ethtool -K DEVICE tso off gso off` does. Features go by name, since new kernels add kinds of TSO. */
void turn_offload_off(const char *node, const char *device)
{
	struct { struct ethtool_gstrings header; char names[MOST_FEATURES][ETH_GSTRING_LEN]; } features = {
		.header = {.cmd = ETHTOOL_GSTRINGS, .string_set = ETH_SS_FEATURES},
	};
	struct { struct ethtool_sfeatures header; struct ethtool_set_features_block blocks[MOST_FEATURES / 32]; } off = {
		.header = {.cmd = ETHTOOL_SFEATURES},
	};
	choose(node);
	change(device, SIOCETHTOOL, (struct ifreq){.ifr_data = (char *)&features});
	off.header.size = (features.header.len + 31) / 32;
	for (unsigned bit = 0; bit < features.header.len; bit++) {
		const char *name = features.names[bit];
		if (!fnmatch("tx-tcp*-segmentation", name, 0) || !strcmp(name, "tx-generic-segmentation"))
			off.blocks[bit / 32].valid |= 1U << bit % 32;
	}
	change(device, SIOCETHTOOL, (struct ifreq){.ifr_data = (char *)&off});
}
