package conformance

import (
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/internal/faultnet"
)

// A free lock is granted, and a release arrives, on a network that is slow or has
// just failed. progress_load.go has the same under load.
func networkCases() []testCase {
	return slices.Concat(
		testCase{name: "SlowNetwork", run: slowNetwork, slow: true}.only(writer),
		testCase{name: "AfterASilence", run: grantsResumeAfterASilence, slow: true}.only(writer),
		testCase{name: "MultiAtADistance", run: multiAtADistance}.only(writer),
		testCase{name: "LateServer", run: lateServer}.only(writer),
		testCase{name: "IdleConnectionsReset", run: idleCut((*faultnet.Proxy).Reset)}.only(writer),
		testCase{name: "IdleConnectionsDropped", run: idleCut((*faultnet.Proxy).Sever)}.only(writer),
	)
}

// A lease has room for ten round trips, but a second has none for two.
func slowNetwork(e *env) {
	const oneWay = 300 * time.Millisecond
	e.needNetwork()
	e.settings.TTL = max(e.settings.TTL, 20*oneWay)
	p := e.client()
	delay := min(oneWay, e.ttl()/20) // the server may have granted less
	p.note("has a round trip of " + (2 * delay).String())
	p.proxy.Delay(delay, delay)
	e.start(e.ctx, p.subject()).granted(e.lapse())
}

// Their requests pile up unanswered. Then each client gets through to another
// third of the servers first, so that votes split where there are votes.
func grantsResumeAfterASilence(e *env) {
	const silence = 2400 * time.Millisecond
	e.needNetwork()
	e.settings.TTL = max(e.settings.TTL, longTTL)
	const clients = 3
	near, far := e.newProxy(), e.newProxy()
	var peers []*peer
	for i := range clients {
		e.h.Dial = fork(near.Dial, far.Dial, func(addr string) bool { return slices.Index(e.h.Addrs, addr)%clients == i })
		peers = append(peers, e.client())
		peers[i].warm()
	}
	far.Silence()
	var waiters []*attempt
	for _, p := range peers {
		p.silence()
		waiters = append(waiters, e.start(e.ctx, p.subject()))
	}
	e.sleep(min(silence, e.ttl()/4))
	for _, p := range peers {
		p.heal()
	}
	e.sleep(settle / 2)
	far.Heal()
	for len(waiters) > 0 {
		var next int
		e.eventually(prompt, "grants to resume after a silence", func() bool {
			next = slices.IndexFunc(waiters, func(w *attempt) bool { return closed(w.done) })
			return next >= 0
		})
		e.unlock(waiters[next].granted(prompt))
		waiters = slices.Delete(waiters, next, next+1)
	}
}

// One by one, these names would take longer than a try may.
func multiAtADistance(e *env) {
	const count, oneWay = 45, 25 * time.Millisecond
	e.needNetwork()
	e.settings.TTL = max(e.settings.TTL, longTTL)
	p := e.client()
	p.proxy.Delay(oneWay, oneWay)
	_, err := e.try(e.ctx, p.Multi(numbered("multi", count)...))
	if err == nil {
		return
	}
	// The contract does not say how many calls a backend serves at once. Multi must
	// manage what separate tries do with time to spare.
	e.is(err, dlock.ErrUnavailable, "TryLock of free names")
	names, began := numbered("separate", count), time.Now()
	e.together(count, func(i int) { _, _ = e.try(e.ctx, p.Mutex(names[i])) })
	if took := time.Since(began); took > tryTime/2 {
		e.skip("the backend takes " + took.String() + " for " + strconv.Itoa(count) + " tries at once at this distance")
	}
	e.fatalf("TryLock of %d free names, with a round trip of %v: %v", count, 2*oneWay, err)
}

func numbered(stem string, n int) (names []string) {
	for i := range n {
		names = append(names, stem+"-"+strconv.Itoa(i))
	}
	return names
}

// A refused connection is an outage, which Open outwaits. It is not permanent.
func lateServer(e *env) {
	e.needURL()
	e.client()
	address, query, _ := strings.Cut(e.h.URL, "?")
	params, err := url.ParseQuery(query)
	e.must(err, "parsing the harness's URL")
	params.Set("prefix", *e.settings.Prefix)

	proxy := e.newProxy()
	proxy.Refuse()
	defer time.AfterFunc(3*settle, proxy.Heal).Stop()
	c, err := dlock.Open(e.ctx, address+"?"+params.Encode(), dlock.WithDialer(proxy.Dial))
	e.must(err, "Open of a server that starts to listen a moment later")
	e.cleanup(func() { _ = c.Close() })
	e.unlock(e.start(e.ctx, c.Mutex(lockName)).granted(e.recovery()))
}

// Each call is the first to meet the dead connections, and must try a new one.
func idleCut(cut func(*faultnet.Proxy)) func(*env) {
	return func(e *env) {
		e.needNetwork()
		e.settings.TTL = max(e.settings.TTL, longTTL) // so that no renewal finds them first
		a, b := e.client(), e.client()
		after := func(call string, fn func() error) {
			a.warm()
			a.note("has its idle connections cut before " + call)
			cut(a.proxy)
			if err := e.bounded(e.recovery(), call, fn); !errors.Is(err, errors.ErrUnsupported) {
				e.must(err, call+" after idle connections were cut")
			}
		}
		var lease *dlock.Lease
		after("TryLock", func() (err error) { lease, err = e.try(e.ctx, a.writer()); return err })
		after("Inspect", func() error { _, err := a.Inspect(e.ctx, lockName); return err })
		after("Downgrade", func() error { return lease.Downgrade(e.ctx) })
		after("Unlock", func() error {
			began, removals := time.Now(), a.tap.count(opRemove)
			err := lease.Unlock()
			if took := time.Since(began); a.tap.count(opRemove) == removals && took < unlockTime {
				e.fatalf("Unlock gave up on a dead connection after %v, and it has %v", took, unlockTime)
			}
			return err
		})
		e.free(b)
	}
}
