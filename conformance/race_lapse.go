package conformance

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/dlock/dlock/backend"
)

// In these races, a lease runs out in the window or just before it.
func lapseRaceCases() []testCase {
	return slices.Concat(
		testCase{name: "LapseDuringRenew", run: lapseDuring(renewOnce), lapses: true, slow: true}.only(writer),
		testCase{name: "LapseDuringRemove", run: lapseDuring(removeOnce), lapses: true, slow: true}.only(writer),
		testCase{name: "RenewalsDuringEnqueue", run: renewalsDuringEnqueue, lapses: true, slow: true}.only(writer),
		testCase{name: "TwoClearTheDead", run: twoClearTheDead, lapses: true, slow: true}.only(writer),
	)
}

// A single is one call that is not retried, and whose outcome does not matter.
type single func(context.Context, *peer, backend.Ticket)

func renewOnce(ctx context.Context, p *peer, t backend.Ticket) {
	_, _ = p.tap.Renew(ctx, []backend.Ticket{t})
}

func removeOnce(ctx context.Context, p *peer, t backend.Ticket) { _, _ = p.tap.Remove(ctx, t) }

// atEachRequest plays a race that takes a lease's time once for each request of
// a call. The playings overlap, so each has a bare peer and a name of its own.
// prepare returns the call, and what to do while its request is kept back. That
// calls deliver, which returns when the call has.
func (e *env) atEachRequest(prepare func(p *peer, t backend.Ticket) (call func(), meanwhile func(deliver func()))) {
	var playing []<-chan struct{}
	for skip := range maxRequests * len(e.h.Addrs) {
		p, t := e.bare(), newTicket(backend.Write)
		t.Name = "request-" + strconv.Itoa(skip+1)
		first := newTicket(backend.Write) // opens the connections
		first.Name = "warm-" + t.Name
		p.enqueue(first, backend.Held)
		p.remove(first)

		call, meanwhile := prepare(p, t)
		hold := p.proxy.HoldRequests(skip)
		called := e.spawn(call)
		if !p.catches(hold, called, prompt) {
			hold.Release()
			break
		}
		playing = append(playing, e.spawn(func() {
			meanwhile(func() {
				p.release(hold)
				e.await(called, e.recovery(), "a call to return after its request was delivered")
			})
		}))
	}
	for _, done := range playing {
		<-done
	}
}

// The call has seen its ticket alive. Then the lock passes to a rival, and the
// rest of the call must neither bring the ticket back nor touch the rival's.
func lapseDuring(call single) func(*env) {
	return func(e *env) {
		e.needNetwork()
		judge := e.client()
		e.atEachRequest(func(p *peer, t backend.Ticket) (func(), func(func())) {
			p.renew()
			p.enqueue(t, backend.Held)
			return func() { call(e.ctx, p, t) }, func(deliver func()) {
				// A call may hold a lock on the server, which then keeps the rival out.
				rival := e.start(e.ctx, judge.Mutex(t.Name))
				e.happens(rival.done, e.lapse())
				deliver()
				lease := rival.granted(e.lapse())
				if status := p.renew(t)[0].Status; status != backend.Gone && status != backend.Unknown {
					e.fatalf("%s lapsed during a call, and is back: Renew reported %s", describe(t), statusNames[status])
				}
				e.busy(judge.Mutex(t.Name))
				e.renewed(lease)
				e.unlock(lease)
			}
		})
	}
}

// By the time that the newcomer goes on, the expiry that it has read is past. The
// holder has renewed meanwhile.
func renewalsDuringEnqueue(e *env) {
	e.needNetwork()
	holder := e.client()
	e.atEachRequest(func(p *peer, t backend.Ticket) (func(), func(func())) {
		lease := e.lock(holder.Mutex(t.Name))
		var state backend.State
		return func() { state, _ = p.tap.Enqueue(e.ctx, t, false) }, func(deliver func()) {
			e.sleep(e.ttl() * 9 / 8)
			// A call that holds a lock on the server may have kept the renewals out.
			until := lease.ValidUntil()
			deliver()
			granted := state.Status == backend.Held
			if !granted {
				_, err := e.try(e.ctx, holder.Mutex(t.Name))
				granted = err == nil
			}
			if granted && time.Now().Before(until) {
				e.fatalf("%q was granted beside a holder that renewed while a newcomer's request was kept back", t.Name)
			}
		}
	})
}

// Both newcomers find a dead holder. The slower one's clearing must spare the faster.
func twoClearTheDead(e *env) {
	e.needNetwork()
	dead := e.client()
	names := numbered("dead", maxRequests)
	dead.tap.inject(opRemove, fail)
	e.together(len(names), func(i int) { e.start(e.ctx, dead.Mutex(names[i])).granted(e.recovery()) })
	dead.silence()
	died := time.Now()
	e.settings.TTL = max(e.settings.TTL, longTTL)
	slow, other := e.bare(), e.bare()
	e.sleep(time.Until(died.Add(e.ttl() * 3 / 2)))

	e.playEach(scene{"two writers find a dead holder", func(r *race) {
		r.overlap(r.ticket(slow, backend.Write).enqueue, func() { r.join(other, backend.Write) })
		r.caught = r.caught && len(names) > 0
	}}, slow, other, func(scene string) *ledger {
		l := e.newLedger(scene)
		l.name, names = names[0], names[1:]
		return l
	})
}
