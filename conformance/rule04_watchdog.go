package conformance

import (
	"context"
	"slices"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

func watchdogCases() []testCase {
	return slices.Concat(
		testCase{name: "ConnectionsDieSilently", run: connectionsDie, turn: throughout}.only(writer),
		testCase{name: "RenewalFailsOnce", run: renewalFailsOnce, slow: true}.only(writer),
		testCase{name: "KilledHolder", run: killedHolder, lapses: true}.on(writer, reader),
		testCase{name: "HoldOutlastsTTL", run: holdOutlastsTTL, lapses: true}.on(writer, reader),
		testCase{name: "LateRenewal", run: lateRenewal, lapses: true}.on(writer, reader),
		testCase{name: "ReadersLapseAlone", run: readersLapseAlone, lapses: true, slow: true}.only(reader),
		testCase{name: "TryClearsTheDead", run: tryClearsTheDead, lapses: true, slow: true}.only(writer),
		testCase{name: "FailedRemovalIsSwept", run: failedRemovalIsSwept, lapses: true}.only(writer),
		testCase{name: "RenewReportsEachTicket", run: renewReportsEachTicket}.only(writer),
		testCase{name: "RenewIgnoresAMinority", run: renewIgnoresAMinority}.only(writer),
	)
}

func holdOutlastsTTL(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.subject())
	token := lease.Token()
	e.sleep(e.ttl() * 7 / 4)
	e.busy(b.rival())
	if lease.Token() != token {
		e.fatalf("the token changed from %d to %d during a hold", token, lease.Token())
	}
	e.unlock(lease)
}

// Each fault has a client of its own, with a write hold, a read hold and a waiter.
func renewalFailsOnce(e *env) {
	faults := []struct {
		name string
		on   func(*peer) fault
	}{
		{"an error", func(*peer) fault { return fail }},
		{"a time-out", func(*peer) fault { return hang }},
		{"a reset", func(p *peer) fault {
			return func(ctx context.Context, c call) ([]backend.State, error) {
				if len(e.h.Addrs) == 0 {
					return loseReply(ctx, c)
				}
				p.proxy.Reset()
				return c.send(ctx)
			}
		}},
		{"a short silence", func(p *peer) fault {
			return func(ctx context.Context, c call) ([]backend.State, error) {
				p.silence()
				time.AfterFunc(e.ttl()/5, p.heal)
				return c.send(ctx)
			}
		}},
	}
	judge := e.client()
	e.together(len(faults), func(i int) {
		p, name := e.client(), faults[i].name
		write, read := e.lock(p.Mutex(name+" w")), e.lock(p.RWMutex(name+" r").RLocker())
		ahead := e.lock(judge.Mutex(name + " q"))
		waiter := p.queue(p.Mutex(name + " q"))
		e.await(p.tap.once(opRenew, faults[i].on(p)), e.lapse(), "a renewal to meet "+name)

		until := read.ValidUntil()
		e.eventually(e.lapse(), "a renewal after "+name, func() bool {
			e.must(write.Err(), "a write hold after "+name)
			e.must(read.Err(), "a read hold after "+name)
			return read.ValidUntil().After(until)
		})
		e.busy(judge.Mutex(name + " w"))
		e.busy(judge.Mutex(name + " r"))
		for _, lease := range []*dlock.Lease{write, read, ahead} {
			e.unlock(lease)
		}
		waiter.granted(e.lapse())
	})
}

// A firewall forgets the connections, and says nothing. New ones work, so the hold
// must last. Finding that out takes time-outs, so the case has the default TTL.
func connectionsDie(e *env) {
	e.needNetwork()
	e.settings.TTL = max(e.settings.TTL, longTTL)
	p := e.client()
	lease := e.lock(p.subject())
	p.proxy.Forget()
	until := time.Now().Add(e.ttl())
	e.eventually(e.lapse(), "a renewal on a new connection", func() bool {
		e.must(lease.Err(), "a hold whose connections died")
		return lease.ValidUntil().After(until)
	})
}

func killedHolder(e *env) {
	e.needProcesses()
	p, child := e.client(), e.process()
	token := child.lock()
	waiter := p.queue(p.rival())
	child.kill()
	if lease := waiter.granted(e.lapse()); e.side.mode != backend.Permit {
		e.fenced(token, lease)
	}
}

// A renewal arrives after someone else has come and gone.
func lateRenewal(e *env) {
	judge := e.client()
	p, t := e.bare(), newTicket(e.side.mode)
	p.enqueue(t, backend.Held)
	p.silence()
	e.unlock(e.start(e.ctx, judge.rival()).granted(e.lapse()))

	p.heal()
	var status backend.Status
	e.eventually(e.recovery(), "Renew to know the ticket's state", func() bool {
		status = p.renew(t)[0].Status
		return status != backend.Unknown
	})
	if status != backend.Gone {
		e.fatalf("Renew reported %s for a ticket that had lapsed, want Gone", statusNames[status])
	}
	e.free(judge)
}

// A live reader must neither keep a dead one's entry alive nor lapse with it.
func readersLapseAlone(e *env) {
	dead, live, c := e.client(), e.client(), e.client()
	old, kept := e.lock(dead.reader()), e.lock(live.reader())
	dead.silence()
	e.sleep(e.lapse())
	e.lost(old)
	e.busy(c.writer())
	e.unlock(kept)
	_, err := e.try(e.ctx, c.writer()) // a wait would let the dead entry lapse after all
	e.must(err, "TryLock, long after one reader was cut off and just after the other left")
}

// Nobody waits for these names, so the one try must itself see past what has lapsed.
func tryClearsTheDead(e *env) {
	dead := e.client()
	e.lock(dead.Mutex("written"))
	e.lock(dead.Mutex("written, then read"))
	e.lock(dead.RWMutex("read").RLocker())
	e.lock(dead.Mutex("queued"))
	dead.queue(dead.Mutex("queued"))
	dead.silence()
	e.sleep(e.lapse())

	p := e.client()
	for _, l := range []dlock.Locker{p.Mutex("written"), p.RWMutex("written, then read").RLocker(), p.Mutex("read"), p.Mutex("queued")} {
		_, err := e.try(e.ctx, l)
		e.must(err, "the first TryLock after a holder's lease ran out")
	}
}

// The client lives on and renews another hold, so a lease or a session that its
// tickets share never lapses. The backend sees the Remove fail, and no other.
func failedRemovalIsSwept(e *env) {
	e.needNetwork()
	a, b := e.client(), e.client()
	e.lock(a.Mutex("kept"))
	lease := e.lock(a.subject())
	a.tap.inject(opRemove, func(ctx context.Context, c call) ([]backend.State, error) {
		ctx, cancel := context.WithCancel(ctx)
		cancel()
		_, _ = c.send(ctx)
		return nil, errInjected
	})
	e.must(e.release(lease), "Unlock")
	e.start(e.ctx, b.rival()).granted(e.lapse() + e.ttl())
}

func renewReportsEachTicket(e *env) {
	e.client()
	p := e.bare()
	held, waiting, removed, unseen := newTicket(backend.Write), newTicket(backend.Write), newTicket(backend.Write), newTicket(backend.Read)
	removed.Name = "removed"
	token := p.enqueue(held, backend.Held).Token
	p.enqueue(waiting, backend.Waiting)
	p.enqueue(removed, backend.Held)
	p.remove(removed)

	p.renew()
	states := p.reports("removed, waiting, never enqueued, held", []backend.Ticket{removed, waiting, unseen, held},
		backend.Gone, backend.Waiting, backend.Gone, backend.Held)
	if states[3].Token != token {
		e.fatalf("Renew reported the token %d for a hold with %d", states[3].Token, token)
	}
	p.remove(waiting)
	p.remove(held)
}
