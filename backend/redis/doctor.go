package redis

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/doctor"
	"github.com/dlock/dlock/internal/redisnode"
)

func init() {
	doctor.Register("redis", examineSingle)
	doctor.Register("rediss", examineSingle)
	doctor.Register("redis+sentinel", examineSentinel)
	doctor.Register("redis+cluster", examineCluster)
}

func examineSingle(ctx context.Context, e *doctor.Exam) {
	examine(ctx, e, e.URL.Hosts, redisnode.GuardAdvice(e))
}

func examineSentinel(ctx context.Context, e *doctor.Exam) {
	examine(ctx, e, discover(ctx, e, "the sentinel's servers", behindSentinel), redisnode.GuardAdvice(e))
}

func examineCluster(ctx context.Context, e *doctor.Exam) {
	examine(ctx, e, discover(ctx, e, "the Cluster's servers", inCluster), "") // a Cluster has no restart_guard
}

// examine checks replicas like masters, since a failover makes them so.
func examine(ctx context.Context, e *doctor.Exam, addrs []string, guardAdvice string) {
	for _, s := range redisnode.Reports(ctx, e, addrs) {
		s.Check(e, guardAdvice)
		checkReplicas(e, s)
	}
}

func checkReplicas(e *doctor.Exam, s redisnode.Report) {
	have, _ := strconv.ParseInt(s.Info.Item("Replication", "connected_slaves"), 10, 64)
	if want, _ := e.URL.Int("min_replicas"); want < have {
		e.Add(doctor.Danger, "replicas",
			fmt.Sprintf("min_replicas is %d and the server has %d, so a failover can promote a replica that lacks a held lock.", want, have),
			fmt.Sprintf("Add min_replicas=%d to the URL; no lock is then granted while a replica is down. Or use etcd or ZooKeeper.", have), s.Addr)
	}
}

// discover returns every server that any of the URL's hosts lists.
func discover(ctx context.Context, e *doctor.Exam, what string, list func(context.Context, *backend.URL, string) ([]string, error)) []string {
	lists := doctor.AskAll(ctx, e, what, e.URL.Hosts, func(ctx context.Context, addr string) ([]string, error) {
		return list(ctx, e.URL, addr)
	})
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...))))
}

func behindSentinel(ctx context.Context, u *backend.URL, addr string) ([]string, error) {
	name, _, _ := strings.Cut(u.Path, "/")
	return redisnode.WithClient(ctx, redisnode.Sentinels(*u), addr, func(c *goredis.Client) (addrs []string, err error) {
		master := goredis.NewMapStringStringCmd(ctx, "sentinel", "master", name)
		replicas := goredis.NewMapStringStringSliceCmd(ctx, "sentinel", "replicas", name)
		if err = c.Process(ctx, master); err == nil {
			err = c.Process(ctx, replicas)
		}
		for _, s := range append(replicas.Val(), master.Val()) {
			addrs = append(addrs, net.JoinHostPort(s["ip"], s["port"]))
		}
		return addrs, err
	})
}

func inCluster(ctx context.Context, u *backend.URL, addr string) ([]string, error) {
	return redisnode.WithClient(ctx, u, addr, func(c *goredis.Client) (addrs []string, err error) {
		slots, err := c.ClusterSlots(ctx).Result() //nolint:staticcheck // what the Cluster client routes by
		for _, slot := range slots {
			for _, node := range slot.Nodes {
				addrs = append(addrs, node.Addr)
			}
		}
		return addrs, err
	})
}
