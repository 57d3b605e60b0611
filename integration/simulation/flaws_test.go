package simulation

import (
	"strings"
	"testing"
	"time"

	"github.com/dlock/dlock/internal/workload"
)

// plain is a busy scenario with no fault, on nodes that are near.
func plain(nodes int, actions ...workload.Action) *scenario {
	s := &scenario{storage: synced, clocks: make([]clock, nodes), roundTrip: ms, span: 12 * time.Second}
	s.mix = workload.Mix{Actions: actions, Names: workload.Contended[:1], Stay: 600 * ms, Pause: 100 * ms, Wait: workload.Never}
	for _, name := range []string{"A", "B"} {
		trips := []time.Duration{ms, ms, ms}[:nodes]
		s.clients = append(s.clients, clientSpec{name: name, ttl: 9 * time.Second, grace: time.Second, workers: 2, trips: trips})
	}
	return s
}

// on plants a flaw in one command.
func on(command string, flaw func(n *node, args []string) string) func(*scenario) {
	return func(s *scenario) {
		s.flaw = func(n *node, args []string) string {
			if !strings.EqualFold(args[0], command) {
				return ""
			}
			return flaw(n, args)
		}
	}
}

// plantedLeak never ends, so TestMain tells goleak of it.
func plantedLeak() { <-make(chan struct{}) }

// Each check is shown a node that breaks the promise which it stands for.
func TestChecksSeePlantedFlaws(t *testing.T) {
	newestFirst := on("ZADD", func(_ *node, args []string) string {
		if strings.Contains(args[1], "waiters:") {
			args[2] = "-" + args[2]
		}
		return ""
	})
	longHolds := func(s *scenario) { s.mix.Stay, s.span = time.Minute, time.Minute }
	cutOff := func(s *scenario) {
		longHolds(s)
		for i := range 8 { // one client, and then the other
			at := time.Duration(1+20*i) * time.Second
			s.faults = append(s.faults, fault{kind: silence, at: at, length: 15 * time.Second, clients: 1 << (i % 2), nodes: 1, way: bothWays})
		}
	}
	records := func(s *scenario) { s.mix.Keep, s.mix.Brief, s.mix.Stay = time.Minute, time.Second, 4*time.Second }
	// A restart of no node switches off the checks of safety, which would fail first.
	unclaimed := func(s *scenario) { s.storage, s.faults = forgetful, []fault{{kind: restart}} }
	for name, c := range map[string]struct {
		nodes       int
		setUp, flaw func(*scenario)
		want        workload.Kind
	}{
		"a clock that runs fast": {1, cutOff, func(s *scenario) { s.clocks[0].drift = 0.5 }, workload.Exclusion},
		"renewals that end a hold": {1, func(s *scenario) { longHolds(s); unclaimed(s) }, on("PEXPIRE", func(_ *node, args []string) string {
			if !strings.HasPrefix(args[1], sidePrefix) {
				args[2] = "1"
			}
			return ""
		}), LostHold},
		"a later token goes first":           {1, nil, newestFirst, workload.TokenOrder},
		"the newest waiter goes first":       {1, unclaimed, newestFirst, Order},
		"the newest goes first on all nodes": {3, nil, newestFirst, Starvation},
		"wake-ups that never arrive": {1, nil, on("PUBLISH", func(_ *node, args []string) string {
			args[2] = ""
			return ""
		}), workload.Stalled},
		"a node that keeps released tickets": {3, func(s *scenario) { s.span = time.Second }, on("DEL", func(n *node, _ []string) string {
			if n.index == 0 {
				return integer(1)
			}
			return ""
		}), Residue},
		"a key that stays": {1, nil, on("DEL", func(n *node, _ []string) string {
			_ = n.data.Set("left over", "")
			return ""
		}), Residue},
		"records that end early": {1, records, on("SET", func(_ *node, args []string) string {
			if strings.Contains(args[1], "record") && len(args) == 5 {
				args[4] = "1"
			}
			return ""
		}), workload.StaleRecord},
		"observers that are not notified": {1, records, on("PUBLISH", func(_ *node, args []string) string {
			if strings.Contains(args[1], "watch") {
				return integer(1)
			}
			return ""
		}), Unseen},
		"a goroutine that stays": {1, nil, on("DEL", func(*node, []string) string {
			go plantedLeak()
			return ""
		}), Leak},
	} {
		t.Run(name, func(t *testing.T) {
			s := plain(c.nodes, workload.Write)
			if c.setUp != nil {
				c.setUp(s)
			}
			if r := play(t, 1, s, false); r.Violation != nil {
				t.Fatalf("with no flaw: %s", r.Report(false))
			}
			c.flaw(s)
			if r := play(t, 1, s, false); r.Violation == nil || r.Violation.Kind != c.want {
				t.Errorf("want a violation of the kind %q, and got: %s", c.want, r.Report(false))
			}
		})
	}
}
