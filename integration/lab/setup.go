// Package lab measures what each set-up does when something breaks. A trial has
// two worker processes debit one account under a lock on real servers, injects
// one fault, and records on one clock what each worker believed and wrote.
// Verdicts, tables and pictures all derive from those records.
package lab

import (
	"time"

	"github.com/dlock/dlock/integration/testbed"
)

// lease is long enough for a restart to fit between two renewals, and for a
// Sentinel failover to fit in one lease.
const lease = 4 * time.Second

// A setup is one way to run the lock's servers.
type setup struct {
	id, title string
	spec      testbed.Spec
	param     string // for the URL
}

const minReplicas = "min_replicas=1"

var restartGuard = "restart_guard=" + lease.String()

var setups = []setup{
	{"redis", "One Redis", testbed.Spec{Kind: testbed.Redis}, ""},
	{"redis-guard", "Redis + guard", testbed.Spec{Kind: testbed.Redis}, restartGuard},
	{"redis-fsync", "Redis + fsync", testbed.Spec{Kind: testbed.Redis, Fsync: true}, ""},
	{"sentinel", "Sentinel", testbed.Spec{Kind: testbed.Sentinel, Fsync: true}, ""},
	{"sentinel-ack", "Sentinel + ack", testbed.Spec{Kind: testbed.Sentinel, Fsync: true}, minReplicas},
	{"redlock", "RedLock", testbed.Spec{Kind: testbed.RedLock}, ""},
	{"redlock-guard", "RedLock + guard", testbed.Spec{Kind: testbed.RedLock}, restartGuard},
	{"etcd", "etcd", testbed.Spec{Kind: testbed.Etcd, Nodes: 3}, ""},
	{"zookeeper", "ZooKeeper", testbed.Spec{Kind: testbed.ZooKeeper, Nodes: 3}, ""},
}

func (s setup) url(bed *testbed.Setup) string { return bed.URL("ttl="+lease.String(), s.param) }

func (s setup) consensus() bool {
	return s.spec.Kind == testbed.Etcd || s.spec.Kind == testbed.ZooKeeper
}

func (s setup) replicates() bool { return s.consensus() || s.spec.Kind == testbed.Sentinel }
