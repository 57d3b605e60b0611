package conformance

import (
	"slices"

	"github.com/dlock/dlock"
)

// These apply to every backend: dlock pings one that is no Pinger with a lock.
func pingCases() []testCase {
	return slices.Concat(
		testCase{name: "FollowsAnOutage", run: pingFollowsAnOutage, slow: true}.only(writer),
		testCase{name: "NeedsOnlyAQuorum", run: pingNeedsOnlyAQuorum}.only(writer),
		testCase{name: "DisturbsNobody", run: pingDisturbsNobody}.only(writer),
		testCase{name: "LeavesNothing", run: pingLeavesNothing, lapses: true}.only(writer),
	)
}

func (p *peer) ping() error {
	return p.e.bounded(tryTime+prompt, "Ping", func() error { return p.Ping(p.e.ctx) })
}

func (p *peer) turnsHealthy() {
	p.e.eventually(p.e.recovery(), "Ping to succeed", func() bool { return p.ping() == nil })
}

// An open connection is no evidence: in a silence it stays open.
func pingFollowsAnOutage(e *env) {
	peers := []*peer{e.client(), e.client()}
	faults := []func(*peer){(*peer).refuse, (*peer).silence}
	e.together(len(peers), func(i int) {
		p := peers[i]
		e.must(p.ping(), "Ping")
		faults[i](p)
		e.is(p.ping(), dlock.ErrUnavailable, "Ping in an outage")
		p.heal()
		p.turnsHealthy()
	})
}

func pingNeedsOnlyAQuorum(e *env) {
	e.client()
	first, _ := e.apart()
	p := e.client()
	first.Refuse()
	p.turnsHealthy()
}

// Pings of one client and of several overlap, beside a hold.
func pingDisturbsNobody(e *env) {
	peers := []*peer{e.client(), e.client()}
	lease := e.lock(peers[0].writer())
	e.together(6, func(i int) {
		for range 2 {
			e.must(peers[i%2].ping(), "Ping, beside others")
		}
	})
	e.busy(peers[1].writer())
	e.unlock(lease)
}

func pingLeavesNothing(e *env) {
	e.needHook(e.h.Count != nil, "Count")
	p := e.client()
	before := e.stored()
	for range 10 {
		e.must(p.ping(), "Ping")
	}
	e.drains(before)
}
