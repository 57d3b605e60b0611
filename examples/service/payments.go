package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/once"
)

// payments takes each user's charges to the bank, one at a time and each once.
type payments struct {
	locks    *dlock.Client
	bank     bank
	receipts sync.WaitGroup
}

func user(r *http.Request) string { return r.Header.Get("X-User") }

func (p *payments) handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /charges", once.Handler(p.locks, user, http.HandlerFunc(p.charge)))
	return mux
}

func (p *payments) charge(w http.ResponseWriter, r *http.Request) {
	cents, err := strconv.Atoi(r.FormValue("cents"))
	c := charge{User: user(r), Key: r.Header.Get("Idempotency-Key"), Cents: cents}
	if err != nil || cents <= 0 || c.User == "" || len(c.User) > 256 || c.Key == "" {
		http.Error(w, "a charge needs X-User, Idempotency-Key and a positive number of cents", http.StatusBadRequest)
		return
	}

	charged := false
	err = dlock.Do(r.Context(), p.account(c), func(ctx context.Context, _ *dlock.Lease) error {
		if err := p.bank(ctx, "charge", c); err != nil {
			return err
		}
		charged = true
		// The receipt outlives this request and this hold, and takes the same lock.
		// With context.WithoutCancel it could get ErrDeadlock in place of its turn.
		p.receipts.Go(func() { p.sendReceipt(dlock.WithoutLease(ctx), c) })
		return nil
	})
	if err != nil {
		slog.Warn("charge", "user", c.User, "charged", charged, "error", err)
	}
	// A lock that is lost after the charge does not undo it, and a 503 would invite another.
	if !charged {
		http.Error(w, "try again with the same Idempotency-Key", http.StatusServiceUnavailable)
		return
	}
	w.WriteHeader(http.StatusCreated)
	fmt.Fprintln(w, "charged", c.Cents)
}

// A charge that gives up on the account logs the holder's token, which lets an
// operator end that hold and no later one: dlock break --token N account:USER.
func (p *payments) account(c charge) *dlock.Mutex {
	return p.locks.Mutex("account:"+c.User, dlock.MaxWait(20*time.Second), dlock.ExplainBusy(), dlock.MaxHold(2*time.Minute))
}

func (p *payments) sendReceipt(ctx context.Context, c charge) {
	err := dlock.Do(ctx, p.account(c), func(ctx context.Context, _ *dlock.Lease) error { return p.bank(ctx, "receipt", c) })
	if err != nil {
		slog.Error("receipt", "user", c.User, "error", err)
	}
}

// awaitReceipts is for when the last request has been answered.
func (p *payments) awaitReceipts(ctx context.Context) error {
	if err := ctx.Err(); err != nil { // some may still be running, and adding receipts
		return err
	}
	sent := make(chan struct{})
	go func() { p.receipts.Wait(); close(sent) }()
	select {
	case <-sent:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("receipts are unsent: %w", ctx.Err())
	}
}
