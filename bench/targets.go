package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// keep turns a lead that dlock has into a target, with room for the noise of a run.
const keep = 0.9

// targets are the least ratios, by comparison and backend.
var targets = map[string]map[string]float64{
	"alone":             {"redis": 0.9, "redlock": 1, "etcd": 0.97, "zookeeper": keep * 1.24},
	"spread":            {"redis": 1.2, "redlock": 1.2, "etcd": keep * 1.24, "zookeeper": keep * 5.4},
	"hot":               {"redis": 1.05, "redlock": 1, "etcd": keep * 5, "zookeeper": keep * 1.5},
	"hot, p99 wait":     {"redis": 1, "redlock": 1, "etcd": 1, "zookeeper": 1},
	"crowd":             {"redis": 1.3, "redlock": 1.2, "etcd": keep * 2.4, "zookeeper": 1.3},
	"crowd, p99 wait":   {"redis": 1, "redlock": 1, "etcd": 1, "zookeeper": 1},
	"crowd with Cohort": {"redis": 10, "redlock": keep * 10.6, "etcd": keep * 37, "zookeeper": keep * 20},
}

// A limit bounds one of dlock's own figures.
type limit struct {
	workload string
	metric   metric
	bound    bound
}

var limits = []limit{
	{"hot", fairness, atLeast(0.99)},
	{"crowd", fairness, atLeast(0.99)},
	{"crowd", starved, atMost(0)},
	{"observers", learnWorst, atMost(100)},
	{"observers", requests, atMost(50)},
	{"waiting", waiterGoroutines, atMost(0.05)}, // a client starts a few for its first waiter
	{"waiting", waiterHeap, atMost(2048)},
	{"parked", requests, atMost(50)},
	{"many", requests, atMost(50)},
	{"many", memory, atMost(1500)},
	{"many-100k", requests, atMost(50)},
	{"many-100k", memory, atMost(1500)},
}

// growth bounds the cost of one unit of work under ten times the load. It would be
// 1, but for the noise of single rounds.
var growth = atMost(1.25)

type bound struct{ least, most float64 }

func atLeast(x float64) bound { return bound{x, math.Inf(1)} }
func atMost(x float64) bound  { return bound{math.Inf(-1), x} }

func (b bound) String() string {
	if math.IsInf(b.most, 1) {
		return "at least " + figure(b.least)
	}
	return "at most " + figure(b.most)
}

// judge returns a table of the targets that bear on the chosen results, and an error
// if any is missed. All may supply the other side of a ratio.
func (all results) judge(chosen results) (report string, err error) {
	var rows [][]string
	missed := 0
	for _, b := range backends {
		if !slices.Contains(strings.Fields(primary), b.name) {
			continue // a round there has too few grants to judge fairness by
		}
		check := func(workload, contender, what, measured string, x float64, want bound) {
			if _, ok := chosen.find(b.title, workload, contender); !ok {
				return
			}
			verdict := ""
			if met := x >= want.least && x <= want.most; !met { // nor is NaN, which was not measured
				verdict, missed = "MISSED", missed+1
			}
			rows = append(rows, []string{b.title, what, measured, want.String(), verdict})
		}
		for _, c := range comparisons {
			if r, ok := c.ratio(all, b.title); ok && targets[c.title][b.name] > 0 {
				check(c.workload, c.contender, c.title, r.String()+" against "+r.against(), r.median, atLeast(targets[c.title][b.name]))
			}
		}
		for _, l := range limits {
			r, _ := all.find(b.title, l.workload, ours)
			check(l.workload, ours, fmt.Sprint(l.workload, ", ", l.metric), figure(r.median(l.metric)), r.median(l.metric), l.bound)
		}
		for _, s := range scalings {
			if small, large, ok := s.costs(all, b.title); ok {
				check(s.large, ours, s.title+", growth in "+s.unit, times(large/small), large/small, growth)
			}
		}
	}
	if missed > 0 {
		err = fmt.Errorf("missed %d of %d targets", missed, len(rows))
	}
	return table("Targets", []string{"Backend", "Figure", "Measured", "Target", ""}, rows), err
}
