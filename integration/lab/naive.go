package lab

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"

	"github.com/redis/go-redis/v9"
)

// A naive lock is one of those that people write on Redis before they write a correct one.
type naive struct {
	expiry  expiry
	release release
	// before, if set, is called before the command that sets the expiry on its own,
	// and before the one that deletes. After false, the client sends nothing more.
	before func(command) bool
}

type expiry int

const (
	noExpiry       expiry = iota // SETNX
	separateExpiry               // SETNX, then PEXPIRE
	atomicExpiry                 // SET NX PX
)

type release int

const (
	blindRelease   release = iota // DEL
	twoStepRelease                // GET, then DEL
	atomicRelease                 // both in one script
)

type command int

const (
	expireCommand command = iota
	deleteCommand
)

var (
	bareSetNX  = naive{}
	fixedLease = naive{expiry: atomicExpiry, release: atomicRelease}
)

//go:embed release.lua
var releaseLua string

var errTaken = errors.New("the key is taken")

func (n naive) open(t *target) (locker, error) {
	db := redis.NewClient(&redis.Options{Addr: t.Addrs[0], Dialer: t.dial, ReadTimeout: -1})
	lock := func(ctx context.Context, name string) (*hold, error) {
		owner := rand.Text()
		h := &hold{held: func() bool { return true }, unlock: func() { n.unlock(ctx, db, name, owner) }}
		return retry(ctx, func() (*hold, error) {
			ttl := t.Lease
			if n.expiry != atomicExpiry {
				ttl = 0
			}
			if ok, err := db.SetNX(ctx, name, owner, ttl).Result(); !ok {
				return nil, errors.Join(err, errTaken)
			}
			if n.expiry == separateExpiry && n.sends(expireCommand) {
				return h, db.PExpire(ctx, name, t.Lease).Err()
			}
			return h, nil
		})
	}
	return locker{lock: lock, close: func() { db.Close() }}, nil
}

func (n naive) unlock(ctx context.Context, db *redis.Client, name, owner string) {
	switch {
	case n.release == twoStepRelease && db.Get(ctx, name).Val() != owner, !n.sends(deleteCommand):
	case n.release == atomicRelease:
		db.Eval(ctx, releaseLua, []string{name}, owner)
	default:
		db.Del(ctx, name)
	}
}

func (n naive) sends(c command) bool { return n.before == nil || n.before(c) }
