package redlock

import (
	"context"
	"fmt"
	"net"
	"slices"

	"github.com/dlock/dlock/internal/doctor"
	"github.com/dlock/dlock/internal/redisnode"
)

func init() { doctor.Register("redlock", examine) }

func examine(ctx context.Context, e *doctor.Exam) {
	servers := redisnode.Reports(ctx, e, e.URL.Hosts)
	for _, s := range servers {
		s.Check(e, redisnode.GuardAdvice(e))
	}
	checkIndependence(e, servers)
}

// checkIndependence looks for nodes that can lose their votes together, or in a failover.
func checkIndependence(e *doctor.Exam, servers []redisnode.Report) {
	const fix = "List only masters, each on a machine of its own, that copy no other server."
	for i, s := range servers {
		if s.Info.Item("Replication", "role") != "master" {
			source := net.JoinHostPort(s.Info.Item("Replication", "master_host"), s.Info.Item("Replication", "master_port"))
			e.Add(doctor.Danger, "redlock-replica", fmt.Sprintf("The node replicates %s, so it has no vote of its own.", source), fix, s.Addr)
		}
		if replicas := s.Info.Item("Replication", "connected_slaves"); replicas != "0" {
			e.Add(doctor.Danger, "redlock-failover", "The node has replicas. One that lags and is promoted forgets the node's votes.",
				"Use nodes that have no replicas: the other nodes are the redundancy.", s.Addr)
		}
		id := s.Info.Item("Server", "run_id")
		if first := slices.IndexFunc(servers, func(o redisnode.Report) bool { return o.Info.Item("Server", "run_id") == id }); id != "" && first < i {
			e.Add(doctor.Danger, "redlock-same-server", fmt.Sprintf("The node is the same server as %s, so one failure takes both.", servers[first].Addr), fix, s.Addr)
		}
	}
}
