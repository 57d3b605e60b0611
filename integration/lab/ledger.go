package lab

import (
	"context"
	_ "embed"
	"errors"

	"github.com/redis/go-redis/v9"
)

// amount is both the opening balance and the size of a debit, so the account
// covers exactly one.
const amount = 100

// The ledger keeps one copy of the account for each defence. All get the same
// reads and debits from the same holders.
const (
	lockAlone   = "lock"
	fencing     = "fencing"
	checkAndSet = "check-and-set"
	sameKey     = "same-key"  // both workers were handed one payment
	ownKey      = "other-key" // each was handed a payment of its own
)

var defences = []struct{ id, title string }{
	{lockAlone, "Lock alone"},
	{fencing, "Fencing token"},
	{checkAndSet, "Check-and-set"},
	{sameKey, "Idempotency key, same payment"},
	{ownKey, "Idempotency keys, two payments"},
}

//go:embed ledger.lua
var ledgerLua string

var ledgerScript = redis.NewScript(ledgerLua)

// A ledger is a Redis of its own, which no fault touches.
type ledger struct {
	addr string
	db   *redis.Client
}

func dialLedger(addr string) *ledger {
	// A retry could debit twice, and the lock would get the blame.
	return &ledger{addr, redis.NewClient(&redis.Options{Addr: addr, MaxRetries: -1, Protocol: 2})}
}

func (l *ledger) open(ctx context.Context, account string) error {
	var fields []any
	for _, d := range defences {
		fields = append(fields, d.id, amount)
	}
	return l.db.HSet(ctx, account, fields...).Err()
}

// read returns the copies whose balance covers a debit.
func (l *ledger) read(ctx context.Context, account string, token int64) (covered []string, err error) {
	for _, d := range defences {
		balance, err := ledgerScript.Run(ctx, l.db, []string{account}, d.id, "read", token).Int()
		if err != nil && !errors.Is(err, redis.Nil) {
			return nil, err
		}
		if balance >= amount {
			covered = append(covered, d.id)
		}
	}
	return covered, nil
}

// debit returns the copies that refused.
func (l *ledger) debit(ctx context.Context, account string, copies []string, token int64, worker string) (refused []string, err error) {
	keys := map[string]string{sameKey: "payment", ownKey: "payment-" + worker}
	for _, id := range copies {
		err := ledgerScript.Run(ctx, l.db, []string{account}, id, "debit", token, keys[id], amount).Err()
		if errors.Is(err, redis.Nil) {
			refused = append(refused, id)
		} else if err != nil {
			return nil, err
		}
	}
	return refused, nil
}

func (l *ledger) balances(ctx context.Context, account string) (map[string]int, error) {
	balances := map[string]int{}
	for _, d := range defences {
		balance, err := l.db.HGet(ctx, account, d.id).Int()
		if err != nil {
			return nil, err
		}
		balances[d.id] = balance
	}
	return balances, nil
}
