package workload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/internal/outage"
)

// restartLimit is longer than any fault.
const restartLimit = 20 * time.Minute

// A Worker is one goroutine of a client. It takes turns that its mix and its
// random numbers choose, and records them.
type Worker struct {
	Name    string
	Client  *Client
	History *History
	Mix     Mix
	Rand    *rand.Rand

	// A holder that receives from victim is about to be cut off, and holds on
	// until what it received is closed.
	victim chan (<-chan struct{})
}

// Work takes turns until stop ends, and finishes the last unless ctx ends too.
// An error is a [Violation].
func (w *Worker) Work(ctx, stop context.Context) error {
	for t := w.Mix.draw(w.Rand); outage.Sleep(stop, t.pause) && stop.Err() == nil; t = w.Mix.draw(w.Rand) {
		w.Client.stall()
		if err := w.act(ctx, t); !w.expected(err) {
			return &Violation{Misbehaved, t.name, w.History.Now(), fmt.Sprintf("%s's %s: %v", w.Name, t.action, err)}
		}
	}
	return nil
}

// expected reports whether rivals, faults or the worker's impatience explain err.
func (w *Worker) expected(err error) bool {
	return err == nil || w.Client.Open != nil && errors.Is(err, dlock.ErrClosed) ||
		slices.ContainsFunc([]error{dlock.ErrBusy, dlock.ErrUnavailable, dlock.ErrLost, context.DeadlineExceeded, context.Canceled},
			func(target error) bool { return errors.Is(err, target) })
}

// Finish takes each name once, which shows that the faults have left neither the
// client nor a name stuck. An error is a [Violation].
func (w *Worker) Finish(ctx context.Context) error {
	for _, name := range w.Mix.Names {
		if err := w.Hold(ctx, name, func() { time.Sleep(time.Millisecond) }); err != nil {
			return &Violation{Stalled, name, w.History.Now(), fmt.Sprintf("%s did not get %q after the faults had ended: %v", w.Name, name, err)}
		}
	}
	return nil
}

// Hold waits for the write lock on name until ctx ends, and holds it during fn.
func (w *Worker) Hold(ctx context.Context, name string, fn func()) error {
	h, err := w.acquire(ctx, turn{action: Write, name: name, wait: Never})
	if err == nil {
		fn()
		h.unlock()
	}
	return err
}

func (w *Worker) act(ctx context.Context, t turn) error {
	switch t.action {
	case BreakName:
		return w.breakName(ctx, t)
	case Close:
		w.History.Note("%s closes its client", w.Name)
		// The next turns need a client, so the end of the work does not end this.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), restartLimit)
		defer cancel()
		return w.Client.Restart(ctx)
	default:
	}
	h, err := w.acquire(ctx, t)
	if t.action == Semaphore && errors.Is(err, errors.ErrUnsupported) {
		return nil
	} else if err != nil {
		return err
	}
	defer h.unlock()
	if err := h.revise(ctx, t.name, t.early); err != nil {
		return err
	}
	h.stay(t.stay/2, t.stubborn)
	switch t.action {
	case Downgrade:
		err = h.downgrade(ctx)
	case Reenter:
		err = h.reenter()
	default:
	}
	h.stay(t.stay/2, t.stubborn)
	return cmp.Or(h.revise(ctx, t.name, t.late), err)
}

func (w *Worker) breakName(ctx context.Context, t turn) error {
	ctx, cancel := context.WithTimeout(ctx, t.wait)
	defer cancel()
	w.History.NoteOn([]string{t.name}, "%s breaks %s", w.Name, t.name)
	var i int
	w.History.update(func() {
		i = len(w.History.breaks)
		w.History.breaks = append(w.History.breaks, Break{Name: t.name, Asked: w.History.Now(), Returned: Never})
	})
	err := w.Client.Current().Break(ctx, t.name)
	w.History.update(func() { w.History.breaks[i].Returned, w.History.breaks[i].Err = w.History.Now(), err })
	return err
}

// describe fills in what a turn asks for.
func (t turn) describe(c *Call) {
	switch t.action {
	case Read:
		c.Mode = dlock.Read
	case Semaphore:
		c.Mode = dlock.Permit
	case Multi:
		c.Names = Contended
	case Cohort:
		c.Cohort = true
	case Limit:
		c.Limited = true
	default:
		c.Verb = string(Write)
	}
}

// locker returns the lock that a turn takes.
func (t turn) locker(client *dlock.Client, opts ...dlock.LockOption) dlock.Locker {
	if t.maxWait {
		opts = append(opts, dlock.MaxWait(t.wait))
	}
	switch t.action {
	case Read:
		return client.RWMutex(t.name, opts...).RLocker()
	case Semaphore:
		return client.Semaphore(t.name, Permits, opts...)
	case Multi:
		return client.Multi(append([]string{t.name}, Contended...)...).With(opts...)
	case Cohort:
		opts = append(opts, dlock.Cohort(3))
	case Limit:
		opts = append(opts, dlock.MaxHold(1+t.stay/2))
	default:
	}
	return client.Mutex(t.name, opts...)
}

func (w *Worker) acquire(ctx context.Context, t turn) (*hold, error) {
	c := &Call{
		Worker: w.Name, Client: w.Client.Current(), Grace: w.Client.Grace, Verb: string(t.action), Names: []string{t.name}, Mode: dlock.Write,
		Returned: Never, Downgraded: Never, Unlocked: Never, ValidUntil: Never, Told: Never,
	}
	t.describe(c)
	var opts []dlock.LockOption
	if w.Mix.Keep > 0 && !c.Cohort { // turns with different labels would share no grant
		opts = append(opts, dlock.Label(label(c, t.action)))
	}
	locker := t.locker(c.Client, opts...)
	lock := locker.Lock
	if t.try {
		lock, t.wait, c.Verb = locker.TryLock, 0, "try "+c.Verb
	} else if !t.maxWait && t.wait != Never {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, t.wait)
		defer cancel()
	}
	w.History.update(func() {
		c.Asked = w.History.Now()
		c.GivesUp = min(c.Asked+t.wait, Never)
		w.History.calls = append(w.History.calls, c)
	})

	lease, err := lock(ctx)
	w.History.update(func() {
		c.Returned, c.Err = w.History.Now(), err
		for i := 0; err == nil && i < len(c.Names); i++ {
			token, _ := lease.TokenOf(c.Names[i])
			c.Tokens = append(c.Tokens, token)
		}
	})
	if err != nil {
		return nil, err
	}
	h := &hold{Worker: w, call: c}
	h.adopt(lease)
	return h, nil
}

// A hold is a call that was granted, until its last Unlock.
type hold struct {
	*Worker
	call  *Call
	lease *dlock.Lease
}

func (h *hold) adopt(lease *dlock.Lease) {
	h.lease = lease
	context.AfterFunc(lease.Context(), func() { h.told(context.Cause(lease.Context())) })
}

func (h *hold) told(cause error) {
	if errors.Is(cause, dlock.ErrLost) {
		h.History.update(func() { h.call.Told, h.call.Loss = min(h.call.Told, h.History.Now()), cmp.Or(h.call.Loss, cause) })
	}
}

func (h *hold) stay(d time.Duration, stubborn bool) {
	lost := h.lease.Context().Done()
	if stubborn {
		lost = nil
	}
	select {
	case <-time.After(d):
	case <-lost:
	case healed := <-h.victim:
		<-healed
	}
}

func (h *hold) downgrade(ctx context.Context) error {
	h.History.update(func() { h.call.Downgraded = h.History.Now() })
	if err := h.lease.Downgrade(ctx); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	h.History.update(func() { h.call.Downgraded = Never })
	return nil
}

// reenter checks rule 9, and goes on with the inner lease alone.
func (h *hold) reenter() error {
	ctx, client, name := h.lease.Context(), h.call.Client, h.call.Names[0]
	if _, err := client.Mutex(name).Lock(ctx); !errors.Is(err, dlock.ErrDeadlock) && h.lease.Err() == nil {
		return fmt.Errorf("locking a name again gave %q, not ErrDeadlock", fmt.Sprint(err))
	}
	inner, err := client.Mutex(name, dlock.Reentrant()).Lock(ctx)
	if err != nil {
		return err
	}
	if inner.Token() != h.lease.Token() {
		err = fmt.Errorf("re-entry changed the token from %d to %d", h.lease.Token(), inner.Token())
	}
	outer := h.lease
	h.adopt(inner)
	_ = outer.Unlock() // a loss reaches the inner lease too
	return err
}

func (h *hold) unlock() {
	h.Client.stall()
	until := h.lease.ValidUntil()
	h.History.update(func() { h.call.Unlocked, h.call.ValidUntil = h.History.Now(), until.Sub(h.History.epoch) })
	h.told(h.lease.Unlock())
}
