package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/cpu"
	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock/integration/testbed"
)

// A backend is one set of servers, which all its contenders share.
type backend struct {
	name, title string
	spec        testbed.Spec
	delays      []time.Duration // added to the round trip to each node
}

const (
	// zkMaxBuffer makes room for the end of a session that has 100,000 nodes.
	zkMaxBuffer = "16777216"
	// jvmWarmUp is for each contender, since a JVM compiles as it goes.
	jvmWarmUp = 2 * time.Second
)

func zooKeeper(nodes int) testbed.Spec {
	return testbed.Spec{Kind: testbed.ZooKeeper, Nodes: nodes, Args: []string{"-Djute.maxbuffer=" + zkMaxBuffer}}
}

var backends = []backend{
	{"redis", "Redis", testbed.Spec{Kind: testbed.Redis}, nil},
	{"redlock", "RedLock", testbed.Spec{Kind: testbed.RedLock}, nil},
	{"etcd", "etcd", testbed.Spec{Kind: testbed.Etcd}, nil},
	{"zookeeper", "ZooKeeper", zooKeeper(1), nil},
	{"etcd3", "etcd, 3 members", testbed.Spec{Kind: testbed.Etcd, Nodes: 3}, nil},
	{"zookeeper3", "ZooKeeper, 3 members", zooKeeper(3), nil},
	{
		"redlock-far", "RedLock, far apart", testbed.Spec{Kind: testbed.RedLock, Nodes: 3},
		[]time.Duration{time.Millisecond, 20 * time.Millisecond, 80 * time.Millisecond},
	},
}

// A site is a backend's running servers, as one trial sees them.
type site struct {
	*testbed.Setup
	delays []time.Duration
	// metered asks for their CPU time. Reading it is slow, so one round does.
	metered bool
}

// chosen returns the entrants that the flags leave.
func (b backend) chosen(w workload) []contender {
	return slices.DeleteFunc(entrants(b.name, w.name), func(c contender) bool { return !pickWorkload(w.name) || !pickContender(c.name) })
}

func (b backend) measure(ctx context.Context) (all results, failures error) {
	if !slices.ContainsFunc(workloads, func(w workload) bool { return len(b.chosen(w)) > 0 }) {
		return nil, nil
	}
	if err := testbed.Prepare(ctx, os.Stderr); err != nil {
		return nil, err
	}
	b.spec.HostNetwork = true
	setup, err := testbed.Start(ctx, b.spec)
	if err != nil {
		return nil, err
	}
	defer setup.Close()
	servers := site{Setup: setup, delays: b.delays}
	if b.spec.Kind == testbed.ZooKeeper {
		for _, c := range entrants(b.name, spread.name) {
			_, err := spread.try(ctx, servers, c, jvmWarmUp)
			failures = errors.Join(failures, err)
		}
	}
	for _, w := range workloads {
		fresh, err := b.compare(ctx, servers, w)
		all, failures = append(all, fresh...), errors.Join(failures, err)
	}
	return all, failures
}

// rounds returns how many c runs, and their length. A floor is in no ratio, so one does.
func (w workload) rounds(c contender) (n int, window time.Duration) {
	n, window = *rounds, roundTime
	if w.window > 0 {
		n, window = 1, w.window
	}
	if strings.HasPrefix(c.name, floor) {
		n = 1
	}
	if *duration > 0 {
		window = *duration
	}
	return n, window
}

// compare runs the contenders in turn, and starts each round with the next one,
// so that a drift in the machine's speed falls on all alike.
func (b backend) compare(ctx context.Context, servers site, w workload) (results, error) {
	entrants := b.chosen(w)
	all, started := make(results, len(entrants)), time.Now().UTC()
	var g errgroup.Group
	if !w.together {
		g.SetLimit(1)
	}
	for round := range *rounds {
		for turn := range entrants {
			i := (round + turn) % len(entrants)
			n, window := w.rounds(entrants[i])
			if round == 0 {
				all[i] = result{
					Backend: b.title, Workload: w.name, Contender: entrants[i].name, Started: started,
					Server: servers.Version, Machine: machine(), Window: window.String(),
				}
			}
			if round >= n {
				continue
			}
			g.Go(func() error {
				s, err := w.try(ctx, site{servers.Setup, servers.delays, round == n-1}, entrants[i], window)
				if err != nil {
					log.Printf("%s failed: %v", all[i].name(), err)
					return fmt.Errorf("%s: %w", all[i].name(), err)
				}
				log.Printf("%s: %s", all[i].name(), s)
				all[i].Rounds = append(all[i].Rounds, s)
				return nil
			})
		}
	}
	err := g.Wait()
	return all.where(func(r result) bool { return len(r.Rounds) > 0 }), err
}

func machine() string {
	model := runtime.GOARCH
	if info, err := cpu.Info(); err == nil && len(info) > 0 {
		model = info[0].ModelName
	}
	return fmt.Sprintf("%s, %d cores, %s, %s", model, runtime.GOMAXPROCS(0), runtime.GOOS, runtime.Version())
}
