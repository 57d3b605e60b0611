package testbed

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

type sentinelServer struct{ redisServer }

func (sentinelServer) config(n *Node) []string {
	s, master := n.setup, n.setup.Nodes[0]
	lines := append(redisListen(n), "dir data",
		fmt.Sprintf("sentinel monitor %s %s %d 2", MasterName, master.host.ip(), master.ports[0]),
		"sentinel down-after-milliseconds "+MasterName+" 1000",
		"sentinel failover-timeout "+MasterName+" 3000", // a split vote is retried after twice this
		"sentinel parallel-syncs "+MasterName+" 2")
	if s.Spec.Password {
		lines = append(lines,
			"sentinel auth-user "+MasterName+" "+Username, "sentinel auth-pass "+MasterName+" "+Password,
			"sentinel sentinel-user "+SentinelUsername, "sentinel sentinel-pass "+SentinelPassword)
	}
	return append(lines, s.Spec.SentinelConfig...)
}

func (sentinelServer) command(n *Node) []string {
	return []string{n.setup.release.program, "server.conf", "--sentinel"}
}

// startSentinels waits for the replicas first: a sentinel asks the master for
// them when it starts, and then only every ten seconds.
func (s *Setup) startSentinels(ctx context.Context) error {
	if err := poll(ctx, func(ctx context.Context) error { return s.replicating(ctx, s.Nodes[0]) }); err != nil {
		return err
	}
	return each(ctx, s.Sentinels, (*Node).Start)
}

// replicating succeeds when every other healthy node follows master.
func (s *Setup) replicating(ctx context.Context, master *Node) error {
	for _, n := range healthy(s.Nodes) {
		info, err := n.redis(ctx, "INFO", "replication").Text()
		switch {
		case err != nil:
			return err
		case n == master && strings.Count(info, "state=online") < len(healthy(s.Nodes))-1:
			return fmt.Errorf("%s lacks a replica", n.Name)
		case n != master && (field(info, "master_link_status") != "up" || field(info, "master_port") != fmt.Sprint(master.ports[0])):
			return fmt.Errorf("%s does not follow %s", n.Name, master.Name)
		}
	}
	return nil
}

// agreedMaster returns the healthy master that all healthy sentinels name.
func (s *Setup) agreedMaster(ctx context.Context) (*Node, error) {
	named := map[string]bool{}
	for _, n := range healthy(s.Sentinels) {
		addr, err := n.redis(ctx, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", MasterName).StringSlice()
		if err != nil {
			return nil, err
		}
		named[strings.Join(addr, ":")] = true
	}
	for _, n := range healthy(s.Nodes) {
		if len(named) == 1 && named[n.Announced] {
			if st, err := n.server.probe(ctx, n); err == nil && st.leader {
				return n, nil
			}
		}
	}
	return nil, errors.New("the sentinels do not agree on a healthy master")
}

// sentinelsSettled succeeds when the set-up could fail over.
func (s *Setup) sentinelsSettled(ctx context.Context) error {
	master, err := s.agreedMaster(ctx)
	if err != nil {
		return err
	}
	for _, n := range healthy(s.Sentinels) {
		info, err := n.redis(ctx, "INFO", "sentinel").Text()
		if err != nil {
			return err
		}
		if view := field(info, "master0"); !strings.Contains(view, "status=ok") || !strings.HasSuffix(view, "slaves=2,sentinels=3") {
			return fmt.Errorf("%s sees %s", n.Name, view)
		}
	}
	return s.replicating(ctx, master)
}
