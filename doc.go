// Package dlock is one Mutex and RWMutex API over Redis, RedLock, etcd and
// ZooKeeper. A URL picks the backend:
//
//	import _ "github.com/dlock/dlock/backend/all" // or only the one in use
//
//	client, err := dlock.Open(ctx, os.Getenv("DLOCK_URL"))
//	...
//	err = dlock.Do(ctx, client.Mutex("account:42"), func(ctx context.Context, lease *dlock.Lease) error {
//		return debit(ctx, lease.Token())
//	})
//
// A lock is a lease that a watchdog renews. A holder that is cut off sees its
// context end before anyone else can be granted the lock. No lease can stop a
// process that is frozen, so a resource that must never see two writers checks
// [Lease.Token], or takes only idempotent work. Packages fence and once do that, and
// package election picks a leader. Package dlocktest is for your own tests.
//
// # How a lock works
//
// The server keeps a queue of tickets for each name. A ticket holds the lock
// when nothing ahead of it conflicts with it, and expires unless it is renewed
// within the TTL.
//
// Lock adds a ticket with a new ID. If there is a rival, it waits for the
// server's notification. The caller then gets a [Lease] over the ticket, or over
// one for each name of a [Multi]. Unlock removes the ticket, which lets the next
// one in.
//
// Every third of the TTL, the client's watchdog renews all its tickets, holding
// or waiting. The replies also tell it of a ticket that was deleted or broken,
// and of a notification that was lost.
//
// Each reply says until when the server keeps the ticket, counted from when the
// request was sent. That is the ticket's validity. A grace period before it runs
// out comes the lease's deadline, when a local timer ends [Lease.Context]:
//
//	renewal sent     reply                    deadline     valid until   expires on the server
//	     |-------------|--------------------------|--- grace ---|-- - - - - - - -|
//	     |<------------------------ TTL ----------------------->|    a rival may hold
//
// # Invariants
//
//  1. The deadline needs no I/O. A network that hangs can only fail to move it.
//  2. Once a ticket holds, only a reply that shows it holding, with the same
//     token, extends its validity.
//  3. A loss is final. No later reply revives a lease, and a waiter that is told
//     that its ticket is gone starts again under a new ID.
//  4. Every request is idempotent, so an unknown outcome is settled by asking
//     again or by removing the ticket.
//  5. A caller that leaves never cuts a request short. The clean-up follows the
//     reply: otherwise it could overtake the request and block the lock for a TTL.
//  6. A call waits for a name only while it has no later name, in sorted order.
//     So calls to [Multi] cannot wait for each other in a circle.
//  7. The ticket of a lost lease stays until Unlock or the end of the grace
//     period, so the client's own clean-up never shortens the time to stop.
package dlock
