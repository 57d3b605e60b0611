package redisnode

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// DialCluster returns a node over the Cluster that the URL's hosts are part of.
func DialCluster(ctx context.Context, u *backend.URL, cfg Config, l Listener) (*Node, error) {
	n := newNode(cfg, l)
	if err := n.useSlots(); err != nil {
		return n, err
	}
	d := &directory{node: n, login: u, guides: u, ask: askCluster, reload: make(chan struct{}, 1), masters: map[string]master{}}
	return n, d.start(ctx, func() {
		for {
			select {
			case <-d.reload:
			case <-n.life.Done():
				return
			}
			_ = d.refresh(n.life) // if no node answers, the last view stands
			outage.Sleep(n.life, 2*headStart)
		}
	})
}

func askCluster(ctx context.Context, node *redis.Client) (v view, err error) {
	ranges, err := node.ClusterSlots(ctx).Result() //nolint:staticcheck // Redis 6 has no CLUSTER SHARDS
	if redis.IsPermissionError(err) {
		ranges, err = askShards(ctx, node)
	}
	for _, r := range ranges {
		for i, member := range r.Nodes {
			addr := reachable(member.Addr, node.Options().Addr)
			if i == 0 {
				v.shards = append(v.shards, shard{r.Start, r.End, addr})
			}
			v.peers = append(v.peers, addr)
		}
	}
	if err == nil && v.shards == nil {
		err = errors.New("the Cluster has no slots yet")
	}
	slices.SortFunc(v.shards, func(a, b shard) int { return a.first - b.first })

	// In random order, so that a node that is cut off with an old view is not asked every time.
	v.peers = slices.Compact(slices.Sorted(slices.Values(v.peers)))
	rand.Shuffle(len(v.peers), func(i, j int) { v.peers[i], v.peers[j] = v.peers[j], v.peers[i] })
	return v, err
}

// askShards is for a user who has the right to CLUSTER SHARDS alone.
func askShards(ctx context.Context, node *redis.Client) (ranges []redis.ClusterSlot, err error) {
	shards, err := node.ClusterShards(ctx).Result()
	for _, s := range shards {
		i := slices.IndexFunc(s.Nodes, func(n redis.Node) bool { return n.Role == "master" && n.Health == "online" })
		if i < 0 {
			continue
		}
		port := cmp.Or(s.Nodes[i].Port, s.Nodes[i].TLSPort)
		if node.Options().TLSConfig != nil {
			port = cmp.Or(s.Nodes[i].TLSPort, port)
		}
		master := []redis.ClusterNode{{Addr: net.JoinHostPort(s.Nodes[i].Endpoint, strconv.FormatInt(port, 10))}}
		for _, r := range s.Slots {
			ranges = append(ranges, redis.ClusterSlot{Start: int(r.Start), End: int(r.End), Nodes: master})
		}
	}
	return ranges, err
}

// reachable completes an address that a node has announced. One that does not know
// its own host gives none or a loopback address, and means the one that it was reached at.
func reachable(announced, origin string) string {
	host, port, _ := net.SplitHostPort(announced) // go-redis has joined it
	originHost, originPort, _ := net.SplitHostPort(origin)
	local := func(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }
	if host == "" || local(host) && !local(originHost) {
		host = originHost
	}
	if port == "0" {
		port = originPort
	}
	return net.JoinHostPort(host, port)
}
