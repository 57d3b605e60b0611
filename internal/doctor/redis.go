package doctor

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
	"github.com/dlock/dlock/internal/redisnode"
)

// maxSkew is far more than a clock under NTP is ever off by.
const maxSkew = time.Second

// A redisServer is what one Redis says of itself.
type redisServer struct {
	addr   string
	info   *redis.InfoCmd
	config *redis.MapStringStringCmd
	users  *redis.StringSliceCmd
	clock  *redis.TimeCmd
	// The server read its clock between these two times.
	sent, answered time.Time
}

func (e *exam) redis(ctx context.Context, ttl time.Duration) {
	addrs := e.url.Hosts
	switch e.url.Scheme {
	case "redis+sentinel":
		addrs = union(askAll(ctx, e, "the sentinel's servers", addrs, e.behindSentinel))
	case "redis+cluster":
		addrs = union(askAll(ctx, e, "the Cluster's servers", addrs, e.inCluster))
	}
	// Replicas are checked like masters, since a failover makes them so.
	servers := askAll(ctx, e, "INFO", addrs, e.readRedis)
	for _, s := range servers {
		e.eviction(s)
		if guard, _ := e.url.Duration("restart_guard"); guard < ttl {
			e.persistence(s, ttl)
		}
		e.skew(s)
		if e.url.Scheme != "redlock" {
			e.replicas(s)
		}
	}
	if e.url.Scheme == "redlock" {
		e.independence(servers)
	}
}

func union(lists [][]string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...))))
}

// withRedis calls fn with a client of addr that connects as the backend does.
func withRedis[T any](ctx context.Context, u *backend.URL, addr string, fn func(*redis.Client) (T, error)) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return fn(redisnode.Connect(ctx, u, addr, 0, outage.Limit))
}

func (e *exam) behindSentinel(ctx context.Context, addr string) ([]string, error) {
	name, _, _ := strings.Cut(e.url.Path, "/")
	return withRedis(ctx, redisnode.Sentinels(*e.url), addr, func(c *redis.Client) (addrs []string, err error) {
		master := redis.NewMapStringStringCmd(ctx, "sentinel", "master", name)
		replicas := redis.NewMapStringStringSliceCmd(ctx, "sentinel", "replicas", name)
		if err = c.Process(ctx, master); err == nil {
			err = c.Process(ctx, replicas)
		}
		for _, s := range append(replicas.Val(), master.Val()) {
			addrs = append(addrs, net.JoinHostPort(s["ip"], s["port"]))
		}
		return addrs, err
	})
}

func (e *exam) inCluster(ctx context.Context, addr string) ([]string, error) {
	return withRedis(ctx, e.url, addr, func(c *redis.Client) (addrs []string, err error) {
		slots, err := c.ClusterSlots(ctx).Result() //nolint:staticcheck // what the Cluster client routes by
		for _, slot := range slots {
			for _, node := range slot.Nodes {
				addrs = append(addrs, node.Addr)
			}
		}
		return addrs, err
	})
}

func (e *exam) readRedis(ctx context.Context, addr string) (redisServer, error) {
	return withRedis(ctx, e.url, addr, func(c *redis.Client) (redisServer, error) {
		s := redisServer{addr: addr, info: c.InfoMap(ctx)}
		if s.info.Err() == nil {
			s.config, s.users = c.ConfigGet(ctx, "*append*"), c.ACLList(ctx)
			s.sent, s.clock, s.answered = time.Now(), c.Time(ctx), time.Now()
		}
		return s, s.info.Err()
	})
}

func (e *exam) eviction(s redisServer) {
	const fix = "Set maxmemory-policy to noeviction. If this server is a cache, keep locks on another."
	switch policy := s.info.Item("Memory", "maxmemory_policy"); {
	case policy == "noeviction":
	case s.info.Item("Memory", "maxmemory") == "0":
		e.add(Warning, "eviction", fmt.Sprintf("maxmemory-policy is %q, which will drop held locks once maxmemory is set.", policy), fix, s.addr)
	default:
		e.add(Danger, "eviction", fmt.Sprintf("maxmemory-policy is %q, which drops held locks when memory is full.", policy), fix, s.addr)
	}
}

func (e *exam) persistence(s redisServer, ttl time.Duration) {
	fix := "Set appendonly yes, appendfsync always and no-appendfsync-on-rewrite no."
	if e.url.Scheme != "redis+cluster" {
		fix += fmt.Sprintf(" Or add restart_guard=%v to every client's URL.", ttl)
	}
	switch {
	case s.info.Item("Persistence", "aof_enabled") != "1":
		e.add(Danger, "persistence", "There is no append-only file, so a restart forgets locks that are held.", fix, s.addr)
	case s.config.Err() != nil:
		e.unchecked("appendfsync", s.config.Err(), s.addr)
	case !redisnode.Syncs(s.config.Val()):
		e.add(Danger, "persistence", "Not every write is synced, so a crash forgets the newest locks.", fix, s.addr)
	case s.users.Err() != nil:
		e.unchecked("ACL LIST", s.users.Err(), s.addr)
	case !redisnode.Replays(s.users.Val()):
		e.add(Danger, "default-user",
			"The default user may not write every key. Many versions replay the append-only file with its rights, so a restart forgets locks that are held.",
			"Give it the rights but no login: user default off ~* &* +@all", s.addr)
	}
}

func (e *exam) replicas(s redisServer) {
	have, _ := strconv.ParseInt(s.info.Item("Replication", "connected_slaves"), 10, 64)
	if want, _ := e.url.Int("min_replicas"); want < have {
		e.add(Danger, "replicas",
			fmt.Sprintf("min_replicas is %d and the server has %d, so a failover can promote a replica that lacks a held lock.", want, have),
			fmt.Sprintf("Add min_replicas=%d to the URL; no lock is then granted while a replica is down. Or use etcd or ZooKeeper.", have), s.addr)
	}
}

// skew claims only the offset that the round trip cannot explain.
func (e *exam) skew(s redisServer) {
	clock, err := s.clock.Result()
	if err != nil {
		e.unchecked("TIME", err, s.addr)
		return
	}
	by, way := clock.Sub(s.answered), "ahead of"
	if by < 0 {
		by, way = s.sent.Sub(clock), "behind"
	}
	if by > maxSkew {
		e.add(Danger, "clock-skew",
			fmt.Sprintf("The server's clock is %v %s this machine's. Locks expire early if it is stepped forward, or on a failover to a later clock.", by.Round(time.Second), way),
			"Run NTP on both machines, set to slew the clock and never to step it.", s.addr)
	}
}

func (e *exam) independence(servers []redisServer) {
	const fix = "List only masters, each on a machine of its own, that copy no other server."
	for i, s := range servers {
		if s.info.Item("Replication", "role") != "master" {
			source := net.JoinHostPort(s.info.Item("Replication", "master_host"), s.info.Item("Replication", "master_port"))
			e.add(Danger, "redlock-replica", fmt.Sprintf("The node replicates %s, so it has no vote of its own.", source), fix, s.addr)
		}
		if replicas := s.info.Item("Replication", "connected_slaves"); replicas != "0" {
			e.add(Danger, "redlock-failover", "The node has replicas. One that lags and is promoted forgets the node's votes.",
				"Use nodes that have no replicas: the other nodes are the redundancy.", s.addr)
		}
		id := s.info.Item("Server", "run_id")
		if first := slices.IndexFunc(servers, func(o redisServer) bool { return o.info.Item("Server", "run_id") == id }); id != "" && first < i {
			e.add(Danger, "redlock-same-server", fmt.Sprintf("The node is the same server as %s, so one failure takes both.", servers[first].addr), fix, s.addr)
		}
	}
}
