package workload

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dlock/dlock"
)

// An Access is a call of Lease.Put or Client.Get.
type Access struct {
	Worker, Name    string
	Asked, Returned time.Duration
	Err             error

	// Put says that Value was written, under a hold with Token, to last for Keep.
	// Otherwise Value and Token are what was read, and are zero for no record.
	Put   bool
	Value string
	Token int64
	Keep  time.Duration
}

func (a *Access) String() string {
	return fmt.Sprintf("%s's %s of %s", a.Worker, a.what(), Seconds(a.Asked))
}

func (a *Access) what() string {
	switch {
	case !a.Put:
		return "Get " + a.Name
	case a.Keep == 0:
		return fmt.Sprintf("deletion in %s with token %d", a.Name, a.Token)
	}
	return fmt.Sprintf("Put %q in %s with token %d for %s", a.Value, a.Name, a.Token, Seconds(a.Keep))
}

func (a *Access) outcome() string {
	switch {
	case a.Err != nil:
		return fmt.Sprintf("the error %.90v", a.Err)
	case a.Put:
		return "success"
	case a.Token == 0:
		return "no record"
	}
	return fmt.Sprintf("%q with token %d", a.Value, a.Token)
}

func (a *Access) lines() []line {
	return []line{
		{a.Asked, []string{a.Name}, a.Worker + " asks: " + a.what()},
		{a.Returned, []string{a.Name}, fmt.Sprintf("%v gives %s", a, a.outcome())},
	}
}

// begin records the start of an access, and gives a Put a value that no other has.
func (h *History) begin(a *Access) *Access {
	h.update(func() {
		if a.Asked, a.Returned = h.Now(), Never; a.Put {
			a.Value = fmt.Sprint("v", len(h.accesses))
		}
		h.accesses = append(h.accesses, a)
	})
	return a
}

// A put is one that a turn has planned.
type put struct {
	keep time.Duration
	// wait is short for some, so that the next Put or the next holder can overtake them.
	wait time.Duration
}

// put does not use the lease's context: a holder that ignores its loss must be
// stopped all the same.
func (h *hold) put(ctx context.Context, name string, p put) error {
	ctx, cancel := context.WithTimeout(ctx, p.wait)
	defer cancel()
	token, _ := h.lease.TokenOf(name)
	a := h.History.begin(&Access{Worker: h.Name, Name: name, Put: true, Token: token, Keep: p.keep})
	err := h.lease.Put(ctx, []byte(a.Value), p.keep)
	h.History.update(func() { a.Returned, a.Err = h.History.Now(), err })
	return unlessUnsupported(err)
}

func (w *Worker) get(ctx context.Context, name string) error {
	a := w.History.begin(&Access{Worker: w.Name, Name: name})
	r, err := w.Client.Current().Get(ctx, name)
	if errors.Is(err, dlock.ErrNoRecord) {
		err = nil
	}
	w.History.update(func() { a.Returned, a.Err, a.Value, a.Token = w.History.Now(), err, string(r.Value), r.Token })
	return unlessUnsupported(err)
}

func unlessUnsupported(err error) error {
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// revise reads the record, as the next holder of a name does, and then puts. It
// goes on after a failure that a fault explains.
func (h *hold) revise(ctx context.Context, name string, puts []put) error {
	if len(puts) == 0 {
		return nil
	}
	err := h.get(ctx, name)
	for i := 0; i < len(puts) && h.expected(err); i++ {
		err = h.put(ctx, name, puts[i])
	}
	if h.expected(err) {
		return nil
	}
	return err
}
