package dlock

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// Break takes name from its present holders, safely. Each is told at its next
// renewal, and has its grace period, or until a [Lease.ValidUntil] that it has
// read, before the lock passes on. One that is dead or frozen expires.
// Break returns when all have gone, which takes up to a TTL.
// Once they are marked, the break goes ahead even if the context ends.
//
// Another library's holder cannot be told, so that is [errors.ErrUnsupported].
func (c *Client) Break(ctx context.Context, name string) error {
	holders, err := c.holders(ctx, name)
	if err != nil {
		return err
	}
	return c.breakHolds(ctx, name, holders)
}

// BreakToken is [Client.Break] for the hold that has this token, as an [Entry]
// shows it. It spares a later holder, and returns nil if that hold is gone.
func (c *Client) BreakToken(ctx context.Context, name string, token int64) error {
	holders, err := c.holdersWith(ctx, name, token)
	if err != nil {
		return err
	}
	return c.breakHolds(ctx, name, holders)
}

func (c *Client) breakHolds(ctx context.Context, name string, holders []backend.Entry) (err error) {
	if slices.ContainsFunc(holders, func(e backend.Entry) bool { return e.Foreign }) {
		return fmt.Errorf("dlock: %w: another library holds %q and cannot be told; only a forced break removes it", errors.ErrUnsupported, name)
	}
	targets := map[string]bool{} // by ID, so that a later holder is spared
	for _, e := range holders {
		targets[e.ID] = true
	}
	for poll := c.store.backoff(); ; outage.Sleep(ctx, poll.NextBackOff()) {
		// Marking again covers a server that has lost the mark in a failover.
		unmarked := slices.DeleteFunc(holders, func(e backend.Entry) bool { return e.Status == backend.Revoked })
		if err := c.store.revoke(ctx, unmarked); err != nil {
			return err
		}
		holders, err = c.holders(ctx, name)
		if holders = slices.DeleteFunc(holders, func(e backend.Entry) bool { return !targets[e.ID] }); len(holders) == 0 {
			return err
		}
	}
}

// ForceBreak deletes the present holders of name at once. This risks two
// holders: the next is granted the lock while the last still believes in its
// lease, for up to a third of the TTL. Use it only when the holder is known to
// be dead, or the resource checks tokens.
func (c *Client) ForceBreak(ctx context.Context, name string) error {
	holders, err := c.holders(ctx, name)
	if err != nil {
		return err
	}
	return c.store.evict(ctx, holders)
}

// ForceBreakToken is [Client.ForceBreak] for the hold that has this token, and
// no later one. It returns nil if that hold is gone.
func (c *Client) ForceBreakToken(ctx context.Context, name string, token int64) error {
	holders, err := c.holdersWith(ctx, name, token)
	if err != nil {
		return err
	}
	return c.store.evict(ctx, holders)
}

func (c *Client) holdersWith(ctx context.Context, name string, token int64) ([]backend.Entry, error) {
	if token <= 0 {
		return nil, fmt.Errorf("dlock: %d is not a token; every hold's is positive", token)
	}
	holders, err := c.holders(ctx, name)
	return slices.DeleteFunc(holders, func(e backend.Entry) bool { return e.Token == 0 || e.Token+c.offset != token }), err
}
