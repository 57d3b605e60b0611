package conformance

import (
	"slices"
	"time"

	"github.com/dlock/dlock/internal/workload"
)

func workloadCases() []testCase {
	return testCase{name: "RandomFaults", run: randomFaults, lapses: true, extraTime: time.Minute}.only(writer)
}

// Set DLOCK_SEED to repeat the choices of a run that failed.
func randomFaults(e *env) {
	config := workload.Config{Actions: workload.Locking, Pause: 100 * time.Millisecond, MinGrants: 40}
	for _, name := range []string{"A", "B", "C"} {
		config.Clients = append(config.Clients, e.client().underFaults(name))
	}
	config.TTL, config.Overtime = e.ttl(), e.recovery()
	w, err := workload.New(config)
	e.must(err, "setting up the workload")
	e.must(w.Round(e.ctx, 3*e.ttl()), "the random workload")
}

// underFaults adds faults of single calls to those of the network.
func (p *peer) underFaults(name string) workload.Target {
	c := workload.Behind(p.proxy, &workload.Client{Name: name}, p.e.ttl())
	c.Use(p.Client)
	c.Heal = p.heal
	if len(p.e.h.Addrs) == 0 {
		c.Outages = []workload.Fault{{Name: "silence", Start: p.silence}, {Name: "refusal", Start: p.refuse}}
		c.Glitches = nil
	}
	spoil := func(name string, o op, f fault) workload.Fault {
		return workload.Fault{Name: name, Start: func() { p.tap.inject(o, f) }}
	}
	c.Glitches = slices.Concat(c.Glitches, []workload.Fault{
		spoil("Enqueue loses its reply", opEnqueue, loseReply),
		spoil("Wait fails", opWait, fail),
		spoil("Renew fails", opRenew, fail),
		spoil("Put loses its reply", opPut, loseReply),
		spoil("Remove fails", opRemove, fail),
		spoil("Remove loses its reply", opRemove, loseReply),
	})
	return c
}
